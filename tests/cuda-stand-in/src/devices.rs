//! Devices and their primary contexts. A context's handle is its ordinal plus one.

use crate::{code::*, driver::*};

pub fn exports_dma_buf() -> bool {
    setting("DMA_BUF", 1) != 0
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<i32>) -> Code {
    started(|driver| give(count, driver.gpus.len() as i32))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<i32>, ordinal: i32) -> Code {
    started(|driver| driver.gpu(ordinal).and_then(|_| give(device, ordinal)))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetName(name: Out<[u8; 14]>, len: i32, device: i32) -> Code {
    started(|driver| {
        driver.gpu(device)?;
        require(len >= 14, INVALID_VALUE)?;
        give(name, *b"CUDA stand-in\0")
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, device: i32) -> Code {
    started(|driver| give(uuid, [driver.gpu(device)?.number; 16]))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Out<i32>, attribute: u32, device: i32) -> Code {
    started(|driver| {
        let number = driver.gpu(device)?.number;
        let answer = match attribute {
            33 => number.into(),             // PCI_BUS_ID
            34 => 0,                         // PCI_DEVICE_ID
            50 => 0xffff,                    // PCI_DOMAIN_ID: one that no machine has
            102 | 103 | 110 | 116 => 1,      // virtual memory, descriptors, RDMA with both
            117 => 1,                        // FLUSH_WRITES_OPTIONS: by the host
            118 => 0,                        // WRITES_ORDERING: none, so a flush is due
            124 => exports_dma_buf().into(), // DMA_BUF_SUPPORTED
            _ => return Err(INVALID_VALUE),
        };
        give(value, answer)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<usize>, device: i32) -> Code {
    started(|driver| {
        driver.gpu(device)?.retained = true;
        give(context, device as usize + 1)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(context: usize) -> Code {
    started(|driver| {
        let ordinal = context.wrapping_sub(1);
        require(driver.gpus.get(ordinal).is_some_and(|gpu| gpu.retained), INVALID_CONTEXT)?;
        CONTEXTS.with_borrow_mut(|stack| stack.push(ordinal));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(context: Out<usize>) -> Code {
    in_context(|_, ordinal| {
        CONTEXTS.with_borrow_mut(Vec::pop);
        context.map_or(Ok(()), |context| give(Some(context), ordinal + 1))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFlushGPUDirectRDMAWrites(target: u32, scope: u32) -> Code {
    in_context(|_, _| require(target == 0 && matches!(scope, 100 | 200), INVALID_VALUE))
}
