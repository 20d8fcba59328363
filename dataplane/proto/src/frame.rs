//! Messages on a stream: a little-endian `u32` length, a CRC32C of the body, then the body.

use std::io::{self, ErrorKind, Read, Write};

use serde::{Serialize, de::DeserializeOwned};

use crate::{checksum::crc32c, limits::MAX_FRAME_BYTES};

pub const HEADER_BYTES: usize = 8;

fn invalid(reason: impl ToString) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, reason.to_string())
}

/// The whole frame, for a caller that sends it along with other bytes.
pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame = Vec::with_capacity(256);
    frame.resize(HEADER_BYTES, 0);
    let mut frame = postcard::to_extend(message, frame).map_err(invalid)?;
    let (header, body) = frame.split_at_mut(HEADER_BYTES);
    if body.len() > MAX_FRAME_BYTES {
        let reason = format!("a message of {} bytes exceeds {MAX_FRAME_BYTES}", body.len());
        return Err(io::Error::new(ErrorKind::InvalidInput, reason));
    }
    header[..4].copy_from_slice(&(body.len() as u32).to_le_bytes());
    header[4..].copy_from_slice(&crc32c(body).to_le_bytes());
    Ok(frame)
}

pub fn write(stream: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&encode(message)?)
}

/// Fails with `UnexpectedEof` when the stream has ended, and with `InvalidData` on a bad frame.
pub fn read<T: DeserializeOwned>(stream: &mut impl Read) -> io::Result<T> {
    let mut header = [0; HEADER_BYTES];
    stream.read_exact(&mut header)?;
    let header = u64::from_le_bytes(header);
    let (len, checksum) = (header as u32 as usize, (header >> 32) as u32);
    if len > MAX_FRAME_BYTES {
        return Err(invalid(format!("a frame of {len} bytes exceeds {MAX_FRAME_BYTES}")));
    }
    let mut body = vec![0; len];
    stream.read_exact(&mut body)?;
    if crc32c(&body) != checksum {
        return Err(invalid("a frame failed its checksum"));
    }
    postcard::from_bytes(&body).map_err(invalid)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Reply, Request};

    #[test]
    fn any_flipped_bit_or_lost_tail_is_an_error() {
        let request = Request::FindVolume { name: "data".into() };
        let frame = encode(&request).unwrap();
        assert_eq!(read::<Request>(&mut &frame[..]).unwrap(), request);
        for bit in 0..frame.len() * 8 {
            let mut damaged = frame.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(read::<Request>(&mut &damaged[..]).is_err(), "bit {bit}");
            assert!(read::<Request>(&mut &frame[..bit / 8]).is_err(), "{} bytes", bit / 8);
        }
    }

    #[test]
    fn random_bodies_decode_to_stable_messages_or_to_errors() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut decoded = 0;
        for _ in 0..20_000 {
            let top = if rng.bool() { 8 } else { 255 };
            let body: Vec<u8> = (0..rng.usize(..64)).map(|_| rng.u8(..=top)).collect();
            decoded += usize::from(postcard::from_bytes::<Reply>(&body).is_ok());
            if let Ok(request) = postcard::from_bytes::<Request>(&body) {
                assert_eq!(read::<Request>(&mut &encode(&request).unwrap()[..]).unwrap(), request);
                decoded += 1;
            }
        }
        assert!(decoded > 1000, "only {decoded} bodies got past the first bytes");
    }
}
