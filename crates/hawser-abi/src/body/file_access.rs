//! Reading and writing files. The procedures differ only in direction, place, company and waiting.

use hawser_core::io::{AccessKind, Data, Positioning};
use hawser_core::runtime::lock;
use hawser_core::{RequestId, TypeId};
use hawser_proto::Result;

use crate::abi::Abi;
use crate::arg::{Buffer, Lazy};
use crate::body::file::{FileId, find};
use crate::status::{Wanted, report};

const READ: bool = false;
const WRITE: bool = true;
const ALONE: bool = false;
const TOGETHER: bool = true;

/// The arguments are checked only here, so that one rank's mistake can fail a collective on all of them.
fn data(buffer: Buffer, count: Lazy<usize>, id: Lazy<TypeId>) -> Result<Data> {
    let (count, id) = (count()?, id()?);
    let datatype = lock()?.types.committed(id)?.clone();
    let address = buffer.address().expose_provenance();
    Ok(Data { buffer: buffer.data(count, &datatype)?, address, count, id, datatype })
}

/// Each row gives a kind of access, and the names of its blocking, nonblocking and split forms.
macro_rules! procedures {
    ($($writes:ident $collective:ident $place:ident $offset:tt: $blocking:ident $(, start $start:ident)? $(, begin $begin:ident)?;)+) => {$(
        procedures!(@blocking $blocking $writes $collective $place $offset);
        $(procedures!(@returning RequestId, start_access $start $writes $collective $place $offset);)?
        $(procedures!(@returning (), begin_access $begin $writes $collective $place $offset);)?
    )+};
    (@blocking $name:ident $writes:ident $collective:ident $place:ident ($($offset:ident)?)) => {
        pub fn $name<A: Abi>(
            id: FileId, $($offset: i64,)? buffer: Buffer, count: Lazy<usize>, datatype: Lazy<TypeId>, status: Wanted<A>,
        ) -> Result<()> {
            let call = AccessKind { writes: $writes, collective: $collective, place: Positioning::$place $(($offset))? };
            find(id)?.file.access(call, data(buffer, count, datatype)).map(|outcome| report(status, outcome))
        }
    };
    (@returning $result:ty, $method:ident $name:ident $writes:ident $collective:ident $place:ident ($($offset:ident)?)) => {
        pub fn $name(
            id: FileId, $($offset: i64,)? buffer: Buffer, count: Lazy<usize>, datatype: Lazy<TypeId>,
        ) -> Result<$result> {
            let call = AccessKind { writes: $writes, collective: $collective, place: Positioning::$place $(($offset))? };
            find(id)?.file.$method(call, data(buffer, count, datatype))
        }
    };
}

procedures! {
    READ ALONE At (offset): file_read_at, start file_iread_at;
    READ ALONE Own (): file_read, start file_iread;
    READ ALONE Shared (): file_read_shared, start file_iread_shared;
    READ TOGETHER At (offset): file_read_at_all, start file_iread_at_all, begin file_read_at_all_begin;
    READ TOGETHER Own (): file_read_all, start file_iread_all, begin file_read_all_begin;
    READ TOGETHER Shared (): file_read_ordered, begin file_read_ordered_begin;
    WRITE ALONE At (offset): file_write_at, start file_iwrite_at;
    WRITE ALONE Own (): file_write, start file_iwrite;
    WRITE ALONE Shared (): file_write_shared, start file_iwrite_shared;
    WRITE TOGETHER At (offset): file_write_at_all, start file_iwrite_at_all, begin file_write_at_all_begin;
    WRITE TOGETHER Own (): file_write_all, start file_iwrite_all, begin file_write_all_begin;
    WRITE TOGETHER Shared (): file_write_ordered, begin file_write_ordered_begin;
}

pub fn file_read_end<A: Abi>(id: FileId, _buffer: Buffer, status: Wanted<A>) -> Result<()> {
    find(id)?.file.end_access(READ).map(|outcome| report(status, outcome))
}

pub fn file_write_end<A: Abi>(id: FileId, _buffer: Buffer, status: Wanted<A>) -> Result<()> {
    find(id)?.file.end_access(WRITE).map(|outcome| report(status, outcome))
}
