//! Whole files in the caller's address space.

use std::ffi::c_void;

use crate::arguments::{give, input, output, take};
use crate::file::File;
use crate::status::{Status, guard};
use crate::transfer::Route;

/// Private, writable and page-aligned: a write to it changes neither the file nor another view.
#[repr(C)]
pub struct Mapping {
    pub data: *mut c_void,
    pub size: usize,
    /// TIERLINE_ROUTE_LENT if these are the DRAM tier's own pages.
    pub route: Route,
    /// For the library alone.
    pub owner: *mut c_void,
}

/// Maps the whole file. Release it with tierline_unmap; the file may be closed sooner.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierline_map(file: *const File, mapping: *mut Mapping) -> Status {
    guard(|| {
        // SAFETY: the header's contract.
        let (file, mapping) = unsafe { (input(file, "file")?, output(mapping, "mapping")?) };
        let owner = file.0.map()?;
        let (data, size, route) = (owner.as_mut_ptr().cast(), owner.len(), owner.route().into());
        mapping.write(Mapping { data, size, route, owner: give(owner).cast() });
        Ok(())
    })
}

/// Leaves `mapping` empty, so that a second call does nothing. It may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierline_unmap(mapping: *mut Mapping) {
    guard(|| {
        // SAFETY: the header's contract.
        if let Some(mapping) = unsafe { mapping.as_mut() } {
            (mapping.data, mapping.size) = Default::default();
            // SAFETY: it is null, or as `tierline_map` left it.
            drop(unsafe {
                take(std::mem::take(&mut mapping.owner).cast::<tierline_client::Mapping>())
            });
        }
        Ok(())
    });
}
