//! Which ports and addresses to use. Pure functions of what the devices report.

use std::cmp::Reverse;
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use crate::wire::{LinkLayer, PortAddress};

/// `DEVICE[:PORT[:GID_INDEX]]`. What is left out is chosen automatically.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortChoice {
    pub device: String,
    pub port: Option<u8>,
    pub gid_index: Option<u8>,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not an RDMA port; write DEVICE[:PORT[:GID_INDEX]], such as mlx5_0:1")]
pub struct ParsePortError(String);

impl FromStr for PortChoice {
    type Err = ParsePortError;

    fn from_str(text: &str) -> Result<Self, ParsePortError> {
        let invalid = || ParsePortError(text.to_owned());
        let mut parts = text.splitn(3, ':');
        let device = parts.next().filter(|name| !name.is_empty()).ok_or_else(invalid)?.to_owned();
        let mut number = || parts.next().map(str::parse).transpose().map_err(|_| invalid());
        match (number()?, number()?) {
            (Some(0), _) => Err(invalid()),
            (port, gid_index) => Ok(Self { device, port, gid_index }),
        }
    }
}

impl fmt::Display for PortChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.device)?;
        self.port.iter().chain(&self.gid_index).try_for_each(|number| write!(f, ":{number}"))
    }
}

/// An entry of a port's table of addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    pub index: u8,
    pub address: Ipv6Addr,
    pub roce_v2: bool,
}

/// A port that is up, as its device reports it.
pub struct PortFacts {
    pub layer: LinkLayer,
    pub lid: u16,
    pub mtu: u8,
    pub gids: Vec<Gid>,
}

/// The entry to send from: the one that was `asked` for, or else the best routable one.
pub fn choose_gid(port: &PortFacts, node: IpAddr, asked: Option<u8>) -> Result<Gid, String> {
    let mut entries = port.gids.iter().copied().filter(|gid| !gid.address.is_unspecified());
    if let Some(index) = asked {
        let found = entries.find(|gid| gid.index == index);
        return found.ok_or_else(|| format!("GID {index} is empty; name another, or none"));
    }
    if port.layer == LinkLayer::InfiniBand {
        let first = entries.min_by_key(|gid| gid.index);
        return first.ok_or_else(|| "it has no GID; check the subnet manager".to_owned());
    }
    let rank = |gid: &Gid| {
        let address = gid.address.to_canonical();
        (address != node.to_canonical(), address.is_ipv6(), gid.index)
    };
    entries.filter(|gid| gid.roce_v2 && is_routable(gid.address)).min_by_key(rank).ok_or_else(
        || {
            "it has no routable RoCE v2 address; give its interface an IP address in this network \
         namespace, or name a GID with --rdma-port"
                .to_owned()
        },
    )
}

fn is_routable(address: Ipv6Addr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => !address.is_link_local(),
        IpAddr::V6(address) => !address.is_unicast_link_local(),
    }
}

/// Which of `ours` should answer a peer's port number `lane`: one on its subnet if there is one,
/// and among equals the one in the same position, since clusters are cabled rail by rail.
pub fn choose_partner(ours: &[PortAddress], theirs: &PortAddress, lane: u8) -> Option<usize> {
    let is_ipv4 = |port: &PortAddress| Ipv6Addr::from(port.gid).to_ipv4_mapped().is_some();
    // The bits beyond a /24, or beyond an IPv6 or InfiniBand prefix, tell only hosts apart.
    let network_bits = if is_ipv4(theirs) { 120 } else { 64 };
    let nearness = |port: &PortAddress| {
        let difference = u128::from_be_bytes(port.gid) ^ u128::from_be_bytes(theirs.gid);
        Reverse(difference.leading_zeros().min(network_bits))
    };
    let fits = |port: &PortAddress| port.layer == theirs.layer && is_ipv4(port) == is_ipv4(theirs);
    let best = ours.iter().filter(|port| fits(port)).map(nearness).min()?;
    let equals: Vec<_> =
        (0..ours.len()).filter(|&at| fits(&ours[at]) && nearness(&ours[at]) == best).collect();
    equals.get(usize::from(lane) % equals.len()).copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(text: &str) -> Ipv6Addr {
        match text.parse().unwrap() {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        }
    }

    fn port(layer: LinkLayer, table: &[(u8, &str, bool)]) -> PortFacts {
        let gid = |&(index, text, roce_v2)| Gid { index, address: address(text), roce_v2 };
        PortFacts { layer, lid: 0, mtu: 3, gids: table.iter().map(gid).collect() }
    }

    #[test]
    fn s25_a_routable_gid_is_chosen_wherever_it_lies() {
        let table = [
            (0, "fe80::1", false),
            (1, "fe80::1", true),
            (2, "::", true),
            (3, "169.254.0.9", true),
            (4, "fd00::7", true),
            (8, "10.0.0.7", false),
            (9, "10.0.0.7", true),
            (13, "10.1.0.7", true),
        ];
        let cases = [
            (8, "0.0.0.0", None, Some(9)),
            (8, "10.1.0.7", None, Some(13)),
            (8, "fd00::7", None, Some(4)),
            (6, "10.0.0.7", None, Some(4)),
            (4, "0.0.0.0", None, None),
            (8, "10.1.0.7", Some(1), Some(1)),
            (8, "10.1.0.7", Some(2), None),
            (8, "10.1.0.7", Some(5), None),
        ];
        for (entries, node, asked, expected) in cases {
            let port = port(LinkLayer::Ethernet, &table[..entries]);
            let chosen = choose_gid(&port, node.parse().unwrap(), asked);
            assert_eq!(chosen.ok().map(|gid| gid.index), expected, "{entries} {node} {asked:?}");
        }
    }

    #[test]
    fn infiniband_uses_its_first_gid() {
        let port = port(LinkLayer::InfiniBand, &[(0, "fe80::2:c903:1", false), (1, "::", false)]);
        assert_eq!(choose_gid(&port, IpAddr::from([10, 0, 0, 1]), None).unwrap().index, 0);
    }

    #[test]
    fn ports_pair_by_subnet_and_then_by_position() {
        let roce = |text| PortAddress {
            layer: LinkLayer::Ethernet,
            lid: 0,
            gid: address(text).octets(),
            mtu: 3,
        };
        let infiniband = |text| PortAddress { layer: LinkLayer::InfiniBand, ..roce(text) };
        let rails = [roce("10.1.0.5"), roce("10.2.0.5")];
        assert_eq!(choose_partner(&rails, &roce("10.2.0.9"), 0), Some(1));
        assert_eq!(choose_partner(&rails, &roce("10.1.0.9"), 1), Some(0));
        assert_eq!(choose_partner(&rails, &roce("fd00::9"), 0), None);
        assert_eq!(choose_partner(&rails, &infiniband("fe80::9"), 0), None);
        let flat = [roce("10.1.0.8"), infiniband("fe80::1"), roce("10.1.0.200")];
        let partners = [0, 1, 2].map(|lane| choose_partner(&flat, &roce("10.1.0.9"), lane));
        assert_eq!(partners, [Some(0), Some(2), Some(0)]);
    }

    #[test]
    fn a_port_choice_reads_back_as_it_was_written() {
        for text in ["mlx5_0", "mlx5_0:2", "rxe1:1:3"] {
            assert_eq!(text.parse::<PortChoice>().unwrap().to_string(), text);
        }
        for text in ["", ":1", "a:", "a:0", "a:x", "a:1:256", "a:1:2:3"] {
            assert!(text.parse::<PortChoice>().is_err(), "{text}");
        }
    }
}
