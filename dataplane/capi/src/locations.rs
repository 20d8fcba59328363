//! Where a file's bytes are, and where the caller is.

use std::ffi::{CString, c_char, c_void};

use crate::arguments::{self, give, input, invalid, output, take};
use crate::file::File;
use crate::status::{Status, c_text, guard};

/// Room for any node's name, with its terminator.
pub const TIERLINE_NODE_NAME_BYTES: usize = 254;

/// Bytes of a file, and the nodes that hold a replica of all of them.
#[repr(C)]
pub struct Location {
    pub offset: u64,
    pub size: u64,
    pub nodes: *const *const c_char,
    pub node_count: usize,
}

#[repr(C)]
pub struct Locations {
    /// In file order, without the holes.
    pub items: *const Location,
    pub count: usize,
    /// For the library alone.
    pub owner: *mut c_void,
}

/// What a `Locations` points into.
#[derive(Default)]
struct Owner {
    items: Vec<Location>,
    lists: Vec<Vec<*const c_char>>,
    names: Vec<CString>,
}

/// Where the committed bytes are: nowhere, off a volume. Release with tierline_locations_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierline_locate(file: *const File, locations: *mut Locations) -> Status {
    guard(|| {
        // SAFETY: the header's contract.
        let (file, locations) = unsafe { (input(file, "file")?, output(locations, "locations")?) };
        let mut owner = Owner::default();
        for tierline_client::Location { range, nodes } in file.0.locate()? {
            let first = owner.names.len();
            owner.names.extend(nodes.iter().map(|node| c_text(node)));
            let list: Vec<_> = owner.names[first..].iter().map(|name| name.as_ptr()).collect();
            let (offset, size) = (range.start, range.end - range.start);
            owner.items.push(Location {
                offset,
                size,
                nodes: list.as_ptr(),
                node_count: list.len(),
            });
            owner.lists.push(list);
        }
        let (items, count) = (owner.items.as_ptr(), owner.items.len());
        locations.write(Locations { items, count, owner: give(owner).cast() });
        Ok(())
    })
}

/// Leaves `locations` empty, so that a second call does nothing. It may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierline_locations_free(locations: *mut Locations) {
    // SAFETY: the header's contract.
    if let Some(locations) = unsafe { locations.as_mut() } {
        (locations.items, locations.count) = Default::default();
        // SAFETY: it is null, or as `tierline_locate` left it.
        drop(unsafe { take(std::mem::take(&mut locations.owner).cast::<Owner>()) });
    }
}

/// Copies into `name` the node that serves `path` to this process: "" off a volume.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierline_node_name(
    path: *const c_char,
    name: *mut c_char,
    size: usize,
) -> Status {
    // SAFETY: the header's contract, and the copy fits.
    guard(|| unsafe {
        let node = c_text(&tierline_client::node_name(arguments::path(path)?)?.unwrap_or_default());
        if name.is_null() || node.count_bytes() >= size {
            return Err(invalid(
                "`name` is null or too small; give it TIERLINE_NODE_NAME_BYTES".into(),
            ));
        }
        name.copy_from_nonoverlapping(node.as_ptr(), node.count_bytes() + 1);
        Ok(())
    })
}
