//! Handles: what C holds in place of an id.
//!
//! A handle that Hawser creates is the id beside a tag that names its kind. A predefined one is whatever its
//! ABI says, and is recognised by value. No handle is ever dereferenced, so garbage is an error, not a crash.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, Ordering};

use hawser_core::{CommId, GroupId, MessageId, OpId, RequestId, TypeId, WinId};
use hawser_proto::{Error, ErrorClass, Result};

use crate::abi::{Abi, rival};
use crate::body::errhandler::ErrhandlerId;
use crate::body::file::FileId;
use crate::body::info::InfoId;
use crate::body::session::SessionId;

/// A row of the table of predefined handles.
pub struct Predefined {
    pub value: *const u8,
    /// What Fortran and `MPI_Comm_toint` call it.
    pub int: c_int,
    pub name: &'static str,
    /// `None` for the null handle, and for one that Hawser does not support.
    pub id: Option<u32>,
}

/// A type of id that C has handles for.
pub trait Kind: Copy + PartialEq {
    const NUMBER: u8;
    const NOUN: &str;
    const CLASS: ErrorClass;
    type Word<A: Abi>: Word;

    /// The null handle comes first.
    fn predefined<A: Abi>() -> &'static [Predefined];
    fn from_raw(id: u32) -> Self;
    fn raw(self) -> u32;

    #[inline(always)]
    fn predefined_row<A: Abi>(self) -> Option<&'static Predefined> {
        Self::predefined::<A>().iter().find(|row| row.id == Some(self.raw()))
    }
}

/// A file is a pointer in every ABI.
macro_rules! word {
    (FileId $abi:ident) => {
        usize
    };
    ($other:ident $abi:ident) => {
        $abi::Handle
    };
}

macro_rules! kinds {
    ($($number:literal $id:ident $noun:literal $class:ident $rows:ident,)+) => {$(
        impl Kind for $id {
            const NUMBER: u8 = $number;
            const NOUN: &str = $noun;
            const CLASS: ErrorClass = ErrorClass::$class;
            type Word<A: Abi> = word!($id A);

            #[inline(always)]
            fn predefined<A: Abi>() -> &'static [Predefined] { A::$rows }
            #[inline(always)]
            fn from_raw(id: u32) -> Self { Self(id) }
            #[inline(always)]
            fn raw(self) -> u32 { self.0 }
        }
    )+};
}

kinds! {
    1 CommId "communicator" Comm COMM_HANDLES,
    2 TypeId "datatype" Type DATATYPE_HANDLES,
    3 ErrhandlerId "error handler" Errhandler ERRHANDLER_HANDLES,
    4 FileId "file" File FILE_HANDLES,
    5 GroupId "group" Group GROUP_HANDLES,
    6 InfoId "info object" Info INFO_HANDLES,
    7 MessageId "message" Request MESSAGE_HANDLES,
    8 OpId "operation" Op OP_HANDLES,
    9 RequestId "request" Request REQUEST_HANDLES,
    10 SessionId "session" Session SESSION_HANDLES,
    11 WinId "window" Win WIN_HANDLES,
}

/// What C keeps a handle in, and where the tag and the id lie in one that Hawser creates.
pub trait Word: Copy + PartialEq + Send + Sync + 'static {
    const ID_SHIFT: u32;
    const ID_MASK: u32;
    /// Whether Fortran's handle is this very word.
    const IS_INT: bool;

    /// Unlike any predefined handle.
    fn tag(kind: u8) -> usize;
    fn narrow(value: usize) -> Self;
    fn wide(self) -> usize;
}

impl Word for usize {
    const ID_SHIFT: u32 = 16;
    const ID_MASK: u32 = u32::MAX;
    const IS_INT: bool = false;

    #[inline(always)]
    fn tag(kind: u8) -> usize {
        0xA501 | usize::from(kind) << 4
    }

    #[inline(always)]
    fn narrow(value: usize) -> Self {
        value
    }

    #[inline(always)]
    fn wide(self) -> usize {
        self
    }
}

impl Word for u32 {
    const ID_SHIFT: u32 = 0;
    const ID_MASK: u32 = (1 << 26) - 1;
    const IS_INT: bool = true;

    #[inline(always)]
    fn tag(kind: u8) -> usize {
        0xC000_0000 | usize::from(kind) << 26
    }

    #[inline(always)]
    fn narrow(value: usize) -> Self {
        value as u32
    }

    #[inline(always)]
    fn wide(self) -> usize {
        self as usize
    }
}

/// The standard ABI keeps the integers below this for predefined handles.
const FIRST_USER_INT: u32 = 4096;

/// Predefined handles that have been looked up: the value, then a byte each of kind and id.
///
/// Open MPI's addresses are known only at run time, and some lie in the program and some in this library,
/// so no table can be built ahead. Each entry stands alone, so it needs no ordering.
static RECOGNISED: [AtomicU64; 1024] = [const { AtomicU64::new(0) }; 1024];

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Handle<A: Abi, K: Kind>(K::Word<A>);

impl<A: Abi, K: Kind> Handle<A, K> {
    #[inline(always)]
    fn of(value: usize) -> Self {
        const { assert!(K::NUMBER < 15, "a tag has four bits for the kind, and all ones is garbage") };
        Self(Word::narrow(value))
    }

    #[inline(always)]
    fn value(self) -> usize {
        self.0.wide()
    }

    #[inline(always)]
    pub fn new(id: impl Into<Option<K>>) -> Self {
        let value = match id.into() {
            None => K::predefined::<A>()[0].value.addr(),
            Some(id) => match id.predefined_row::<A>() {
                Some(row) => row.value.addr(),
                None => {
                    assert!(
                        id.raw() <= K::Word::<A>::ID_MASK,
                        "this ABI has handles for 2^26 objects of a kind"
                    );
                    (id.raw() as usize) << K::Word::<A>::ID_SHIFT | K::Word::<A>::tag(K::NUMBER)
                }
            },
        };
        Self::of(value)
    }

    #[inline(always)]
    pub fn clear(&mut self) {
        *self = Self::new(None);
    }

    /// The id, unless the handle is null or garbage. Whether the object still exists is for its owner to say.
    #[inline(always)]
    pub fn id(self) -> Option<K> {
        self.decode(|| self.recognise().ok_or(())).ok()
    }

    /// The id, unless finding it would take a search.
    #[inline(always)]
    pub fn known(self) -> Option<K> {
        self.decode(|| Err(())).ok()
    }

    /// The same, and quicker still for one predefined object.
    #[inline(always)]
    pub fn likely(self, id: K) -> Option<K> {
        if self.is(Self::new(id)) { Some(id) } else { self.known() }
    }

    /// The id of a predefined handle that has been looked up before.
    #[inline(always)]
    pub fn recognised(self) -> Option<K> {
        u8::try_from(self.slot().load(Ordering::Relaxed) ^ self.key()).ok().map(|id| K::from_raw(id.into()))
    }

    #[inline(always)]
    pub fn is(self, other: Self) -> bool {
        self.0 == other.0
    }

    /// The id of an argument called `name`.
    #[inline(always)]
    pub fn get(self, name: &str) -> Result<K> {
        self.decode(move || self.recognise_or_explain(name))
    }

    /// The same, for an argument that may be the null handle.
    #[inline(always)]
    pub fn optional(self, name: &str) -> Result<Option<K>> {
        if self.0 == Self::new(None).0 { Ok(None) } else { self.get(name).map(Some) }
    }

    // `new`, `id`, `get` and `optional` as calls, for where size matters more than speed.

    #[inline(never)]
    pub fn make(id: impl Into<Option<K>>) -> Self {
        Self::new(id)
    }

    #[inline(never)]
    pub fn owner(self) -> Option<K> {
        self.id()
    }

    #[inline(never)]
    pub fn fetch(self, name: &str) -> Result<K> {
        self.get(name)
    }

    #[inline(never)]
    pub fn fetch_optional(self, name: &str) -> Result<Option<K>> {
        self.optional(name)
    }

    /// Garbage becomes -1, which [`Self::from_int`] turns into garbage again.
    pub fn to_int(self) -> c_int {
        if K::Word::<A>::IS_INT {
            return self.value() as c_int;
        }
        match (self.row(), self.id()) {
            (Some(row), _) => row.int,
            (None, Some(id)) => id.raw().wrapping_add(FIRST_USER_INT) as c_int,
            (None, None) => -1,
        }
    }

    pub fn from_int(int: c_int) -> Self {
        if K::Word::<A>::IS_INT || int == -1 {
            return Self::of(int as u32 as usize);
        }
        if let Some(id) = (int as u32).checked_sub(FIRST_USER_INT) {
            return Self::new(K::from_raw(id));
        }
        let row = K::predefined::<A>().iter().find(|row| row.int == int);
        Self::of(row.map_or(u32::MAX as usize, |row| row.value.addr()))
    }

    #[inline(always)]
    fn decode<E>(self, unknown: impl FnOnce() -> std::result::Result<u32, E>) -> std::result::Result<K, E> {
        let (shift, mask) = (K::Word::<A>::ID_SHIFT, K::Word::<A>::ID_MASK);
        let id = if self.value() & !((mask as usize) << shift) == K::Word::<A>::tag(K::NUMBER) {
            (self.value() >> shift) as u32 & mask
        } else {
            match self.recognised() {
                Some(id) => id.raw(),
                None => unknown()?,
            }
        };
        Ok(K::from_raw(id))
    }

    #[inline(always)]
    fn slot(self) -> &'static AtomicU64 {
        &RECOGNISED[A::spread(self.value()) % RECOGNISED.len()]
    }

    #[inline(always)]
    fn key(self) -> u64 {
        (self.value() as u64) << 16 | u64::from(K::NUMBER) << 8
    }

    fn row(self) -> Option<&'static Predefined> {
        K::predefined::<A>().iter().find(|row| row.value.addr() == self.value())
    }

    #[cold]
    #[inline(never)]
    fn recognise(self) -> Option<u32> {
        let id = self.row()?.id?;
        if let Ok(small) = u8::try_from(id) {
            self.slot().store(self.key() | u64::from(small), Ordering::Relaxed);
        }
        Some(id)
    }

    #[cold]
    #[inline(never)]
    fn recognise_or_explain(self, name: &str) -> Result<u32> {
        self.recognise().ok_or_else(|| self.invalid(name))
    }

    fn invalid(self, name: &str) -> Error {
        let cause = match self.row() {
            Some(row) if self.0 == Self::new(None).0 => format!("{name} is {}", row.name),
            Some(row) => format!("{name} is {}, which Hawser does not support", row.name),
            None => {
                // MPICH's predefined communicators, datatypes and operations.
                let is_mpichs =
                    !A::FOLLOWS_MPICH && matches!(self.value() as u32 >> 16, 0x4400 | 0x4c00 | 0x5800);
                let cure =
                    ": it is one of MPICH's, so compile and link all of the program with HAWSER_ABI=mpich";
                let reason = rival::<A>().map(|rival| format!(": {}", rival.explain::<A>()));
                let reason = reason.or(is_mpichs.then(|| cure.into())).unwrap_or_default();
                format!("{name} is {:#x}, which is no {} handle{reason}", self.value(), K::NOUN)
            }
        };
        Error::new(K::CLASS, cause)
    }
}

impl<A: Abi> Handle<A, TypeId> {
    /// The datatype of a message of `count` items. MPICH lets an empty one have none.
    #[inline(always)]
    pub fn for_items(self, count: usize, name: &str) -> Result<TypeId> {
        match self.get(name) {
            Err(_) if A::FOLLOWS_MPICH && count == 0 => Ok(TypeId::of(hawser_data::Primitive::Byte)),
            outcome => outcome,
        }
    }
}

/// The error for a handle that was once valid.
pub fn freed<K: Kind>() -> Error {
    Error::new(K::CLASS, format_args!("the {} has been freed", K::NOUN))
}
