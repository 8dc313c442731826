//! Checks on C arguments, and the types that carry raw ones safely into the bodies.
//!
//! The checks on integers share one signature, so that the table can name any of them for a scalar or for
//! the elements of an array. Each failure names the argument and its value.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::NonNull;

use hawser_core::{ROOT_ELSEWHERE, ROOT_HERE, Source};
use hawser_data::{Datatype, UserBuf};
use hawser_proto::{Error, ErrorClass, Result, error};

use crate::abi::Abi;

/// An argument that is checked only if the body asks for it.
pub type Lazy<'a, T> = &'a dyn Fn() -> Result<T>;

/// Whether a procedure was called in its large-count form.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Small,
    Large,
}

#[inline(always)]
pub fn int(value: i64, _name: &str) -> Result<c_int> {
    Ok(value as c_int)
}

#[inline(always)]
pub fn flag(value: i64, _name: &str) -> Result<bool> {
    Ok(value != 0)
}

#[inline(always)]
pub fn distance(value: i64, _name: &str) -> Result<isize> {
    Ok(value as isize)
}

#[inline(always)]
pub fn offset(value: i64, _name: &str) -> Result<i64> {
    Ok(value)
}

#[inline(always)]
pub fn count(value: i64, name: &str) -> Result<usize> {
    natural(value, name, ErrorClass::Count)
}

#[inline(always)]
pub fn length(value: i64, name: &str) -> Result<usize> {
    natural(value, name, ErrorClass::Arg)
}

/// `None` is `MPI_PROC_NULL`. The engine checks ranks and tags.
#[inline(always)]
pub fn destination<A: Abi>(value: i64, _name: &str) -> Result<Option<c_int>> {
    Ok(Some(value as c_int).filter(|&rank| rank != A::PROC_NULL))
}

#[inline(always)]
pub fn source<A: Abi>(value: i64, _name: &str) -> Result<Source> {
    Ok(match value as c_int {
        rank if rank == A::ANY_SOURCE => Source::Any,
        rank if rank == A::PROC_NULL => Source::Null,
        rank => Source::Rank(rank),
    })
}

/// Gives the two roots of an intercommunicator's collectives the engine's values.
#[inline(always)]
pub fn root<A: Abi>(value: i64, _name: &str) -> Result<c_int> {
    Ok(match value as c_int {
        root if root == A::ROOT => ROOT_HERE,
        root if root == A::PROC_NULL => ROOT_ELSEWHERE,
        root => root,
    })
}

/// `None` is `MPI_ANY_TAG`.
#[inline(always)]
pub fn recvtag<A: Abi>(value: i64, _name: &str) -> Result<Option<c_int>> {
    Ok(Some(value as c_int).filter(|&tag| tag != A::ANY_TAG))
}

#[inline(always)]
pub fn natural<T: TryFrom<i64>>(value: i64, name: &str, class: ErrorClass) -> Result<T> {
    T::try_from(value).map_err(move |_| negative(value, name, class))
}

#[cold]
#[inline(never)]
fn negative(value: i64, name: &str, class: ErrorClass) -> Error {
    Error::new(class, format_args!("{name} is {value}, which is negative"))
}

/// What an argument means that must be one of a few constants.
pub fn choice<T, const N: usize>(
    value: c_int,
    meanings: [(c_int, T); N],
    name: &str,
    expected: &str,
) -> Result<T> {
    let found = meanings.into_iter().find(|(known, _)| *known == value);
    found.map(|(_, meaning)| meaning).ok_or_else(|| error!(Arg, "{name} is {value}, which is not {expected}"))
}

/// An integer result. `None` is `MPI_UNDEFINED`.
pub trait Integer {
    fn wide(self) -> Option<i64>;
}

macro_rules! integers {
    ($($type:ty),+) => {$(
        impl Integer for $type {
            #[inline(always)]
            fn wide(self) -> Option<i64> { Some(self as i64) }
        }
    )+};
}

integers!(bool, i32, u32, isize, usize, i64, u64);

impl<T: Integer> Integer for Option<T> {
    #[inline(always)]
    fn wide(self) -> Option<i64> {
        self?.wide()
    }
}

/// A result in the C type of its argument. One that does not fit is `MPI_UNDEFINED`, as the standard asks.
#[inline(always)]
pub fn narrow<A: Abi, C: TryFrom<i64> + TryFrom<c_int>>(value: impl Integer) -> C {
    let fitted = value.wide().and_then(|wide| C::try_from(wide).ok());
    fitted.or(C::try_from(A::UNDEFINED).ok()).expect("every C type holds an int")
}

#[inline(always)]
pub fn pointer<T>(address: *mut T, name: &str) -> Result<NonNull<T>> {
    NonNull::new(address).ok_or_else(|| null(name))
}

#[cold]
#[inline(never)]
fn null(name: &str) -> Error {
    error!(Arg, "{name} is a null pointer")
}

/// # Safety
/// Unless it is null or `length` is zero, `address` holds `length` elements that nothing else uses.
#[inline(always)]
pub unsafe fn slice<'a, T>(address: *mut T, length: usize, name: &str) -> Result<&'a mut [T]> {
    let start = if length == 0 { NonNull::dangling() } else { pointer(address, name)? };
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts_mut(start.as_ptr(), length) })
}

/// # Safety
/// `address` is null or a C string that outlives the call.
pub unsafe fn string<'a>(address: *mut c_char, name: &str) -> Result<&'a [u8]> {
    // SAFETY: the caller's promise.
    Ok(unsafe { CStr::from_ptr(pointer(address, name)?.as_ptr()) }.to_bytes())
}

/// An input array of any C type, whose elements are checked as they are read.
pub struct Array<T> {
    start: *const c_void,
    name: &'static str,
    element: unsafe fn(*const c_void, usize) -> Result<T>,
}

impl<T> Array<T> {
    /// # Safety
    /// `element` can read as many elements at `start` as the standard requires of this argument, which is
    /// as many as a body asks for.
    pub unsafe fn new(
        start: *const c_void,
        name: &'static str,
        element: unsafe fn(*const c_void, usize) -> Result<T>,
    ) -> Self {
        Self { start, name, element }
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> Result<T> {
        pointer(self.start.cast_mut(), self.name)?;
        // SAFETY: the promise made to `new`.
        unsafe { (self.element)(self.start, index) }.map_err(|error| self.at_index(error, index))
    }

    #[cold]
    fn at_index(&self, error: Error, index: usize) -> Error {
        Error::new(error.class(), format_args!("{}[{index}]: {error}", self.name))
    }

    pub fn read(&self, length: usize) -> Result<Vec<T>> {
        (0..length).map(|index| self.get(index)).collect()
    }
}

/// Room for a string result.
pub struct Text {
    start: *mut c_char,
    name: &'static str,
}

impl Text {
    /// # Safety
    /// `start` is null, or has the room that the standard requires of this argument, which is the
    /// capacity that a body passes to [`Self::write`].
    pub unsafe fn new(start: *mut c_char, name: &'static str) -> Self {
        Self { start, name }
    }

    /// Writes as much of `text` as fits in `capacity` bytes with its terminator, and returns its length.
    pub fn write(&self, text: &[u8], capacity: usize) -> Result<usize> {
        let Some(room) = capacity.checked_sub(1) else { return Ok(0) };
        let (start, length) = (pointer(self.start, self.name)?.cast::<u8>(), text.len().min(room));
        // SAFETY: at most `capacity` bytes, which `new` was promised.
        unsafe {
            start.as_ptr().copy_from_nonoverlapping(text.as_ptr(), length);
            start.add(length).write(0);
        }
        Ok(length)
    }
}

/// The address of message data.
#[derive(Clone, Copy)]
pub struct Buffer {
    address: *mut u8,
    name: &'static str,
}

/// `MPI_IN_PLACE`, whatever the ABI calls it.
const IN_PLACE: usize = 1;

impl Buffer {
    /// # Safety
    /// `address` holds the data that the call's other arguments describe, for as long as the standard
    /// requires, and a body describes no other data to [`Self::data`].
    #[inline(always)]
    pub unsafe fn new<A: Abi>(address: *mut c_void, name: &'static str) -> Self {
        let address = if address.addr() == A::IN_PLACE { address.with_addr(IN_PLACE) } else { address };
        Self { address: address.cast(), name }
    }

    #[inline(always)]
    pub fn address(self) -> *mut u8 {
        self.address
    }

    #[inline(always)]
    pub fn is_in_place(self) -> bool {
        self.address.addr() == IN_PLACE
    }

    /// `count` instances of `datatype`.
    #[inline(always)]
    pub fn data(self, count: usize, datatype: &Datatype) -> Result<UserBuf> {
        self.data_at(0, count, datatype)
    }

    /// The same, `offset` bytes on.
    #[inline(always)]
    pub fn data_at(self, offset: isize, count: usize, datatype: &Datatype) -> Result<UserBuf> {
        if self.address.addr() <= IN_PLACE {
            Self::check_special(self.is_in_place(), self.name, offset, count, datatype)?;
        }
        // SAFETY: the promise made to `new`.
        unsafe { UserBuf::new(self.address.wrapping_offset(offset), count, datatype) }.map(UserBuf::located)
    }

    /// A quicker [`Self::data_at`], for a datatype with no gaps in host memory. It gives `None` for too long a count.
    #[inline(always)]
    pub fn dense_data_at(
        self,
        datatype: &Datatype,
    ) -> Option<impl Fn(isize, usize) -> Option<UserBuf> + use<>> {
        let is_plain = self.address.addr() > IN_PLACE && !hawser_sys::gpu::is_loaded();
        let (start, size) =
            (self.address.wrapping_offset(datatype.dense_at().filter(|_| is_plain)?), datatype.size());
        Some(move |offset, count: usize| {
            let len = count.checked_mul(size).filter(|&len| len <= isize::MAX as usize)?;
            // SAFETY: the promise made to `new`.
            Some(unsafe { UserBuf::from_raw(start.wrapping_offset(offset), len) })
        })
    }

    /// Null is also `MPI_BOTTOM`, and is a mistake only if the data would then lie in the first page.
    #[cold]
    #[inline(never)]
    fn check_special(
        in_place: bool,
        name: &str,
        offset: isize,
        count: usize,
        datatype: &Datatype,
    ) -> Result<()> {
        const PAGE_BYTES: isize = 4096;
        if count == 0 || datatype.size() == 0 {
            Ok(())
        } else if in_place {
            Err(error!(Buffer, "{name} is MPI_IN_PLACE, which is not allowed here"))
        } else if datatype.true_lower_bound().saturating_add(offset) < PAGE_BYTES {
            Err(error!(Buffer, "{name} is a null pointer, but its count is {count}"))
        } else {
            Ok(())
        }
    }
}
