//! MPI-IO.

use std::ffi::CStr;
use std::marker::PhantomData;
use std::path::Path;
use std::ptr::NonNull;
use std::sync::Arc;

use hawser_core::io::{self, AccessKind, Data, OpenFlags, Positioning, Representation, View};
use hawser_core::runtime::lock;
use hawser_data::{Constructor, Datatype, Order, Primitive, Subarray};
use hawser_proto::error;

use crate::job::call;
use crate::plain::{count_in, lend, packed_bytes, type_id};
use crate::request::Lent;
use crate::{Comm, Plain, Request, Result, Scope};

/// How a file is opened. All but the first allow reading and writing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpenMode {
    /// It must exist, and is only read.
    Read,
    /// It must exist.
    Update,
    /// It is made if it does not exist, and emptied if it does.
    Create,
    /// It must not exist.
    CreateNew,
}

/// A rank's part of an array that a file holds in row-major order. Each slice has an entry for each dimension.
#[derive(Clone, Copy, Debug)]
pub struct Block<'a> {
    /// The size of the array.
    pub whole: &'a [usize],
    /// Where the part starts.
    pub start: &'a [usize],
    /// The size of the part.
    pub size: &'a [usize],
}

/// A file that the ranks of a communicator have open. Offsets count bytes of the rank's view, which at first
/// is the whole file. Reads return how many items they found.
///
/// ```
/// use hawser_mpi::{File, OpenMode};
///
/// # hawser_mpi::run(|world| {
/// # let folder = hawser_tests::Scratch::default();
/// # let path = folder.path().join("ranks");
/// let file = File::open(world, path, OpenMode::Create)?;
/// file.write_at_all(8 * world.rank() as u64, &[world.rank() as f64])?;
/// file.sync()?;
/// assert_eq!(file.size()?, 8 * world.size() as u64);
/// file.close()
/// # }).unwrap();
/// ```
#[must_use = "only closing a file reports whether it was saved"]
pub struct File<'job> {
    file: Arc<io::File>,
    job: PhantomData<&'job ()>,
}

const READ: bool = false;
const WRITE: bool = true;
const ALONE: bool = false;
const TOGETHER: bool = true;

fn signed(bytes: u64) -> Result<i64> {
    i64::try_from(bytes).map_err(|_| error!(Arg, "{bytes} bytes are beyond the largest file"))
}

/// A mistake goes with the data, so that it fails a collective on every rank.
///
/// # Safety
/// As for [`lend`].
unsafe fn describe<T: Plain>(
    (writes, collective): (bool, bool),
    offset: Option<u64>,
    items: NonNull<[T]>,
) -> (AccessKind, Result<Data>) {
    let place = offset.map_or(Ok(Positioning::Shared), |offset| signed(offset).map(Positioning::At));
    let call = AccessKind { writes, collective, place: place.clone().unwrap_or(Positioning::At(0)) };
    let data = place.and_then(|_| {
        let mut mpi = lock()?;
        // SAFETY: the caller's promise.
        let (buffer, id) = (unsafe { lend(&mut mpi, items) }?, type_id::<T>(&mut mpi)?);
        let (address, datatype) = (items.addr().get(), mpi.types.get(id)?.clone());
        Ok(Data { buffer, address, count: items.len(), id, datatype })
    });
    (call, data)
}

impl<'job> File<'job> {
    /// A collective. If it fails on one rank, it does on all.
    pub fn open(comm: &Comm<'job>, path: impl AsRef<Path>, mode: OpenMode) -> Result<Self> {
        let (path, exclusive) = (path.as_ref(), mode == OpenMode::CreateNew);
        let (write, create) = (mode != OpenMode::Read, exclusive || mode == OpenMode::Create);
        let access =
            OpenFlags { read: true, write, create, exclusive, permissions: 0o666, ..OpenFlags::default() };
        call(c"MPI_File_open", || {
            let file = io::File::open(comm.id, path, Ok((mode as i64, access)), false, false)?;
            if mode == OpenMode::Create {
                file.set_size(Ok(0))?;
            }
            Ok(Self { file: Arc::new(file), job: PhantomData })
        })
    }

    /// A collective. Afterwards every rank's writes are in the file. Only [`Self::sync`] waits for the device.
    pub fn close(self) -> Result<()> {
        call(c"MPI_File_close", || self.file.close(false).and(self.file.release()))
    }

    /// A collective. Afterwards what any rank has written is on the device, and every rank can read it.
    pub fn sync(&self) -> Result<()> {
        call(c"MPI_File_sync", || self.file.sync_together())
    }

    /// In bytes.
    pub fn size(&self) -> Result<u64> {
        call(c"MPI_File_get_size", || self.file.local.size())
    }

    /// A collective, which cuts the file or extends it.
    pub fn set_size(&self, bytes: u64) -> Result<()> {
        call(c"MPI_File_set_size", || self.file.set_size(signed(bytes)))
    }

    /// A collective. From now on this rank sees only its block of an array of `T` that starts at byte `start`
    /// of the file, and then the same block of each array that follows.
    pub fn view_block<T: Plain>(&mut self, start: u64, block: Block) -> Result<()> {
        self.set_view(start, || {
            let Block { whole, start, size } = block;
            if start.len() != whole.len() || size.len() != whole.len() {
                return Err(error!(Arg, "the entries of {block:?} differ in number"));
            }
            let item = Constructor::Contiguous { count: packed_bytes::<T>(), inner: Primitive::Byte.into() };
            let array = Subarray {
                sizes: whole.into(),
                subsizes: size.into(),
                starts: start.into(),
                order: Order::C,
            };
            Datatype::new(Constructor::Subarray { array, inner: Datatype::new(item)? })
        })
    }

    /// A collective. From now on this rank sees the whole file again.
    pub fn view_whole(&mut self) -> Result<()> {
        self.set_view(0, || Ok(Primitive::Byte.into()))
    }

    fn set_view(&self, start: u64, filetype: impl FnOnce() -> Result<Datatype>) -> Result<()> {
        let (byte, writable) = (Primitive::Byte.into(), self.file.local.is_writable());
        let view = |_| View::new(signed(start)? as u64, byte, filetype()?, Representation::Native, writable);
        call(c"MPI_File_set_view", || self.file.set_view(view))
    }

    /// `offset` is `None` for the pointer that the ranks share.
    fn read<T: Plain>(
        &self,
        name: &'static CStr,
        all: bool,
        offset: Option<u64>,
        into: &mut [T],
    ) -> Result<usize> {
        call(name, || {
            // SAFETY: the call blocks.
            let (call, data) = unsafe { describe((READ, all), offset, into.into()) };
            count_in::<T>(self.file.access(call, data)?.bytes)
        })
    }

    fn write<T: Plain>(&self, name: &'static CStr, all: bool, offset: Option<u64>, data: &[T]) -> Result<()> {
        call(name, || {
            // SAFETY: the call blocks.
            let (call, data) = unsafe { describe((WRITE, all), offset, data.into()) };
            self.file.access(call, data).map(drop)
        })
    }

    /// Reads without the other ranks.
    pub fn read_at<T: Plain>(&self, offset: u64, into: &mut [T]) -> Result<usize> {
        self.read(c"MPI_File_read_at", ALONE, Some(offset), into)
    }

    /// Writes without the other ranks.
    pub fn write_at<T: Plain>(&self, offset: u64, data: &[T]) -> Result<()> {
        self.write(c"MPI_File_write_at", ALONE, Some(offset), data)
    }

    /// A collective, which can merge the ranks' small reads into large ones.
    pub fn read_at_all<T: Plain>(&self, offset: u64, into: &mut [T]) -> Result<usize> {
        self.read(c"MPI_File_read_at_all", TOGETHER, Some(offset), into)
    }

    /// A collective, which can merge the ranks' small writes into large ones.
    pub fn write_at_all<T: Plain>(&self, offset: u64, data: &[T]) -> Result<()> {
        self.write(c"MPI_File_write_at_all", TOGETHER, Some(offset), data)
    }

    /// A collective. The ranks read in their order, from where the last ordered access ended.
    pub fn read_ordered<T: Plain>(&self, into: &mut [T]) -> Result<usize> {
        self.read(c"MPI_File_read_ordered", TOGETHER, None, into)
    }

    /// A collective. The ranks write in their order, from where the last ordered access ended.
    pub fn write_ordered<T: Plain>(&self, data: &[T]) -> Result<()> {
        self.write(c"MPI_File_write_ordered", TOGETHER, None, data)
    }

    /// Starts [`Self::read_at`]. The request gives back all of `into`, and the count.
    pub fn start_read_at<'scope, T: Plain>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        offset: u64,
        into: &'scope mut [T],
    ) -> Result<Request<'scope, (&'scope mut [T], usize)>> {
        let into = NonNull::from(into);
        call(c"MPI_File_iread_at", || {
            // SAFETY: it is borrowed for the scope, which waits for the request.
            let (call, data) = unsafe { describe((READ, ALONE), Some(offset), into) };
            Ok(scope.adopt(self.file.start_access(call, data)?, Lent::of(into), |lent, status| {
                // SAFETY: this is `into`, and the read is done.
                Ok((unsafe { lent.take_back() }, count_in::<T>(status.bytes)?))
            }))
        })
    }

    /// Starts [`Self::write_at`].
    pub fn start_write_at<'scope, T: Plain>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        offset: u64,
        data: &'scope [T],
    ) -> Result<Request<'scope>> {
        call(c"MPI_File_iwrite_at", || {
            // SAFETY: it is borrowed for the scope, which waits for the request.
            let (call, data) = unsafe { describe((WRITE, ALONE), Some(offset), data.into()) };
            Ok(scope.adopt(self.file.start_access(call, data)?, Lent::NOTHING, |_, _| Ok(())))
        })
    }
}
