//! The error that MPI procedures return: a class from the standard and a sentence for the user.

use std::fmt;

/// The standard's error classes. Each ABI numbers them in its own way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, zerocopy::TryFromBytes)]
#[repr(u8)]
pub enum ErrorClass {
    Buffer,
    Count,
    Type,
    Tag,
    Comm,
    Rank,
    Request,
    Root,
    Group,
    Op,
    Topology,
    Dims,
    Arg,
    Unknown,
    Truncate,
    Other,
    Intern,
    Pending,
    InStatus,
    Access,
    Amode,
    Assert,
    BadFile,
    Base,
    Conversion,
    Disp,
    DupDatarep,
    FileExists,
    FileInUse,
    File,
    InfoKey,
    InfoNokey,
    InfoValue,
    Info,
    Io,
    Keyval,
    Locktype,
    Name,
    NoMem,
    NotSame,
    NoSpace,
    NoSuchFile,
    Port,
    Quota,
    ReadOnly,
    RmaAttach,
    RmaConflict,
    RmaRange,
    RmaShared,
    RmaSync,
    Service,
    Size,
    Spawn,
    UnsupportedDatarep,
    UnsupportedOperation,
    Win,
    RmaFlavor,
    ProcAborted,
    ValueTooLarge,
    Session,
    Errhandler,
    Abi,
    /// A process that the call depends on has died, in a job with fault tolerance.
    ProcFailed,
    /// The same for a wildcard receive, which stays pending.
    ProcFailedPending,
    /// The communicator has been revoked.
    Revoked,
}

/// One pointer wide, so that a `Result<()>` comes back in a register.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(Box<(ErrorClass, String, Option<i32>)>);

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// `cause` names the offending value, but not the procedure or the rank: the reporter adds those.
    #[cold]
    #[inline(never)]
    pub fn new(class: ErrorClass, cause: impl fmt::Display) -> Self {
        Self(Box::new((class, cause.to_string(), None)))
    }

    /// For a failure that one of the program's callbacks has reported with `code`.
    pub fn with_code(mut self, code: i32) -> Self {
        self.0.2 = Some(code);
        self
    }

    pub fn code(&self) -> Option<i32> {
        self.0.2
    }

    /// Whether it is one that a program with fault tolerance recovers from.
    pub fn is_fault(&self) -> bool {
        matches!(self.class(), ErrorClass::ProcFailed | ErrorClass::Revoked)
    }

    pub fn class(&self) -> ErrorClass {
        self.0.0
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0.1)
    }
}

impl std::error::Error for Error {}

/// Builds an [`Error`] from a class and a format string: `error!(Tag, "tag {tag} is negative")`.
///
/// The arguments are formatted out of line, so a check costs its caller only a compare.
#[macro_export]
macro_rules! error {
    ($class:ident, $($format:tt)+) => {
        $crate::Error::new($crate::ErrorClass::$class, format_args!($($format)+))
    };
}
