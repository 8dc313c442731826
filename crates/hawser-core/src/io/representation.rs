//! Converting between memory and the representation that a view names.

use std::sync::Arc;

use hawser_data::{Datatype, Primitive, UserBuf, external32};
use hawser_proto::{Result, error};

use crate::TypeId;

/// Given the program's buffer and datatype, a number of elements, and the file's bytes.
pub type Conversion = Box<dyn Fn(*mut u8, TypeId, usize, *mut u8) -> Result<()> + Send + Sync>;

/// From `MPI_Register_datarep`. It is user code, so only the program's threads may call it.
pub struct Custom {
    pub name: Vec<u8>,
    pub size_of: Box<dyn Fn(Primitive) -> Result<usize> + Send + Sync>,
    /// `None` leaves the bytes as they are.
    pub read: Option<Conversion>,
    pub write: Option<Conversion>,
}

#[derive(Clone)]
pub enum Representation {
    Native,
    /// Native under another name, as in the peers.
    Internal,
    External32,
    Custom(Arc<Custom>),
}

/// The memory side of a read or a write.
pub struct Data {
    pub buffer: UserBuf,
    /// As the program gave them.
    pub address: usize,
    pub count: usize,
    pub id: TypeId,
    pub datatype: Datatype,
}

impl Representation {
    pub const BUILT_IN: [Self; 3] = [Self::Native, Self::Internal, Self::External32];

    pub fn name(&self) -> &[u8] {
        match self {
            Self::Native => b"native",
            Self::Internal => b"internal",
            Self::External32 => b"external32",
            Self::Custom(custom) => &custom.name,
        }
    }

    pub(super) fn converts(&self) -> bool {
        matches!(self, Self::External32 | Self::Custom(_))
    }

    fn size_of(&self, primitive: Primitive) -> Result<usize> {
        match self {
            Self::Custom(custom) => (custom.size_of)(primitive),
            _ => external32::size_of(primitive),
        }
    }

    /// A datatype as the file holds it.
    pub fn stored(&self, datatype: &Datatype) -> Result<Datatype> {
        if self.converts() {
            datatype.as_stored(&|primitive| self.size_of(primitive))
        } else {
            Ok(datatype.clone())
        }
    }

    /// Converts as many whole elements as `stored` holds, and returns their bytes in memory.
    pub(super) fn convert(&self, data: &Data, stored: &UserBuf, to_file: bool) -> Result<usize> {
        let prefix =
            data.datatype.stored_prefix(data.count, stored.len(), &|primitive| self.size_of(primitive))?;
        let memory = data.buffer.part(0, prefix.bytes);
        match self {
            _ if prefix.elements == 0 => {}
            Self::Custom(custom) => match if to_file { &custom.write } else { &custom.read } {
                Some(convert) => {
                    let address = std::ptr::with_exposed_provenance_mut(data.address);
                    convert(
                        address,
                        data.id,
                        prefix.elements,
                        stored.contiguous().expect("a copy is in one piece"),
                    )?;
                }
                None if self.stored(&data.datatype)?.size() != data.datatype.size() => {
                    return Err(error!(
                        Conversion,
                        "the representation changes sizes, but has no conversion function"
                    ));
                }
                None if to_file => stored.copy_from(&memory),
                None => memory.copy_from(&stored.part(0, prefix.bytes)),
            },
            _ if to_file => external32::encode(&data.datatype, &memory, stored)?,
            _ => external32::decode(&data.datatype, &memory, stored)?,
        }
        Ok(prefix.bytes)
    }
}
