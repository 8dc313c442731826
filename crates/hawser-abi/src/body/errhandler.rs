//! Error handlers, and [`raise`], through which every failure reaches one.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{c_int, c_void};
use std::sync::{Arc, OnceLock};

use hawser_boot::{InitialErrhandler, Settings};
use hawser_core::check;
use hawser_core::{CommId, WinId};
use hawser_proto::{Result, error};

use crate::abi::{Abi, end_job};
use crate::arg;
use crate::body::error_codes::{describe, row_of};
use crate::body::file::{self, FileId};
use crate::body::name::Object;
use crate::body::session::SessionId;
use crate::body::user_state::{UserState, destroy_unused};
use crate::failure::Failure;
use crate::handle::{Handle, Kind, freed};
use crate::language::Language;
use crate::registry::{Global, Registry};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ErrhandlerId(pub u32);

impl ErrhandlerId {
    pub const FATAL: Self = Self(0);
    pub const ABORT: Self = Self(1);
    pub const RETURN: Self = Self(2);
    /// Of C++. MPICH's methods throw the code that they are returned. Open MPI's drop it, so there this is fatal.
    pub const THROW: Self = Self(3);

    fn is_predefined(self) -> bool {
        self.0 <= Self::THROW.0
    }
}

/// The handler that the job was started with (MPI 5.0, section 11.5). A bad setting is `MPI_Init`'s to report.
pub fn initial() -> InitialErrhandler {
    static INITIAL: OnceLock<InitialErrhandler> = OnceLock::new();
    *INITIAL.get_or_init(|| Settings::from_env().unwrap_or_default().initial_errhandler)
}

/// What an error handler is set on. `None` is an error with no communicator, or `MPI_FILE_NULL`.
#[derive(Clone, Copy)]
pub enum Owner {
    Comm(Option<CommId>),
    File(Option<FileId>),
    Session(Option<SessionId>),
    Win(Option<WinId>),
}

impl Owner {
    fn key(self) -> (u8, Option<u32>) {
        match self {
            Self::Comm(comm) => (CommId::NUMBER, comm.map(Kind::raw)),
            Self::Win(window) => (WinId::NUMBER, window.map(Kind::raw)),
            Self::File(file) => (FileId::NUMBER, file.map(Kind::raw)),
            Self::Session(session) => (SessionId::NUMBER, session.map(Kind::raw)),
        }
    }
}

type Callback = unsafe extern "C" fn(object: *mut c_void, code: *mut c_int, ...);

#[derive(Clone)]
struct UserHandler {
    callback: Callback,
    /// If it has one, the callback takes the handle and the code by value, and then this.
    state: Option<Arc<UserState>>,
    language: Language,
    /// The kind of handle that the callback takes.
    kind: u8,
    /// One for each handle that the user holds, and one for each owner.
    references: usize,
}

impl UserHandler {
    fn call<A: Abi, K: Kind>(self, mut handle: Handle<A, K>, mut code: c_int) -> c_int {
        if let Some(state) = self.state {
            type WithState<A, K> = unsafe extern "C" fn(Handle<A, K>, c_int, *mut c_void);
            // SAFETY: the user gave this function, of that type, for this kind of handle.
            unsafe {
                std::mem::transmute::<Callback, WithState<A, K>>(self.callback)(handle, code, state.pointer())
            };
            return code;
        }
        let mut int = handle.to_int();
        let object =
            if self.language == Language::C { (&raw mut handle).cast() } else { (&raw mut int).cast() };
        // SAFETY: the user gave this function, in this language, for this kind of handle.
        unsafe { (self.callback)(object, &mut code) };
        code
    }
}

struct Handlers {
    created: Registry<UserHandler>,
    /// An owner that is absent has its default.
    set: BTreeMap<(u8, Option<u32>), ErrhandlerId>,
    /// The owners whose handler nobody has chosen, for them or for what they came from.
    unchosen: BTreeSet<(u8, Option<u32>)>,
    /// The owners of private communicators, who hear of those communicators' failed requests.
    redirected: BTreeMap<u32, Owner>,
}

static HANDLERS: Global<Handlers> = Global::new(Handlers {
    created: Registry::new(),
    set: BTreeMap::new(),
    unchosen: BTreeSet::new(),
    redirected: BTreeMap::new(),
});

impl Handlers {
    fn of(&self, owner: Owner) -> ErrhandlerId {
        self.set.get(&owner.key()).copied().unwrap_or_else(|| match owner {
            Owner::File(_) => ErrhandlerId::RETURN,
            Owner::Win(_) | Owner::Session(_) => ErrhandlerId::FATAL,
            Owner::Comm(_) => match initial() {
                InitialErrhandler::Fatal => ErrhandlerId::FATAL,
                InitialErrhandler::Abort => ErrhandlerId::ABORT,
                InitialErrhandler::Return => ErrhandlerId::RETURN,
            },
        })
    }

    /// Fails unless `handler` can serve objects of that kind.
    fn check(&mut self, handler: ErrhandlerId, kind: u8) -> Result<()> {
        if handler.is_predefined()
            || self.created.get(handler.0).ok_or_else(freed::<ErrhandlerId>)?.kind == kind
        {
            return Ok(());
        }
        Err(error!(Errhandler, "the error handler was created for another kind of object"))
    }

    fn retain(&mut self, handler: ErrhandlerId) -> ErrhandlerId {
        if let Some(user) = self.created.get(handler.0) {
            user.references += 1;
        }
        handler
    }

    fn release(&mut self, handler: ErrhandlerId) {
        if let Some(user) = self.created.get(handler.0) {
            user.references -= 1;
            if user.references == 0 {
                self.created.remove(handler.0);
            }
        }
    }

    fn assign(&mut self, owner: Owner, handler: ErrhandlerId) {
        self.retain(handler);
        self.unchosen.remove(&owner.key());
        if let Some(old) = self.set.insert(owner.key(), handler) {
            self.release(old);
        }
    }

    /// Who hears of an error that belongs to no live object. Since MPI 4 that is `MPI_COMM_SELF`, but
    /// older programs set their handler on `MPI_COMM_WORLD` alone.
    fn resolve(&self, owner: Owner) -> Owner {
        let own = Owner::Comm(Some(CommId::SELF));
        match owner {
            _ if self.set.contains_key(&owner.key()) => owner,
            Owner::Comm(Some(comm)) if self.redirected.contains_key(&comm.0) => self.redirected[&comm.0],
            Owner::File(_) => Owner::File(None),
            Owner::Comm(Some(CommId::WORLD | CommId::SELF)) => owner,
            _ if self.set.contains_key(&own.key()) => own,
            _ => Owner::Comm(Some(CommId::WORLD)),
        }
    }
}

/// Gives a new object the handler of the one that it came from.
pub fn inherit(parent: Owner, child: Owner) {
    let mut handlers = HANDLERS.lock();
    let handler = handlers.of(parent);
    handlers.assign(child, handler);
    if !handlers.set.contains_key(&parent.key()) || handlers.unchosen.contains(&parent.key()) {
        handlers.unchosen.insert(child.key());
    }
}

pub fn redirect(private: CommId, owner: Option<Owner>) {
    let redirected = &mut HANDLERS.lock().redirected;
    match owner {
        Some(owner) => redirected.insert(private.0, owner),
        None => redirected.remove(&private.0),
    };
}

pub fn forget(owner: Owner) {
    let mut handlers = HANDLERS.lock();
    handlers.unchosen.remove(&owner.key());
    if let Some(old) = handlers.set.remove(&owner.key()) {
        handlers.release(old);
    }
}

/// Reports that `procedure` failed, and gives the code for it to return.
#[cold]
#[inline(never)]
pub fn raise<A: Abi>(procedure: &str, owner: Owner, Failure(failure): Failure) -> c_int {
    let row = row_of::<A>(failure.error.class());
    let code = failure.error.code().unwrap_or(row.code);
    let owner = if failure.comm.is_some() { Owner::Comm(failure.comm) } else { owner };
    invoke::<A>(failure.handler.unwrap_or_else(|| responsible::<A>(owner)), code, &|| {
        let place = if check::is_on() { check::explain_error(failure.error.class()) } else { String::new() };
        format!("{procedure}: {} ({}){place}", failure.error, row.name)
    })
}

/// In MPICH, an object whose handler was never chosen follows that of `MPI_COMM_WORLD`.
fn responsible<A: Abi>(owner: Owner) -> (Owner, ErrhandlerId) {
    let handlers = HANDLERS.lock();
    let follows =
        A::FOLLOWS_MPICH && !matches!(owner, Owner::File(_)) && handlers.unchosen.contains(&owner.key());
    let owner = if follows { Owner::Comm(None) } else { owner };
    let owner = handlers.resolve(owner);
    (owner, handlers.of(owner))
}

/// The same for a procedure that makes an object: `given` is the object's handler, which hears as if `nobody` had it.
#[cold]
#[inline(never)]
pub fn raise_to<A: Abi>(
    procedure: &str,
    nobody: Owner,
    given: Handle<A, ErrhandlerId>,
    mut failure: Failure,
) -> c_int {
    let given = given.id().filter(|&handler| check(nobody, Some(handler)).is_ok());
    failure.0.handler = given.map(|handler| (nobody, handler));
    raise::<A>(procedure, nobody, failure)
}

/// Fails unless `handler` can serve an object like `owner`.
pub fn check(owner: Owner, handler: Option<ErrhandlerId>) -> Result<()> {
    handler.map_or(Ok(()), |handler| HANDLERS.lock().check(handler, owner.key().0))
}

/// Returns the code, which a handler may have replaced, as it may in the peers.
fn invoke<A: Abi>(
    (owner, handler): (Owner, ErrhandlerId),
    code: c_int,
    message: &dyn Fn() -> String,
) -> c_int {
    // A procedure that failed early has not taken this, and the handler must not inherit it.
    Language::take();
    let mut handlers = HANDLERS.lock();
    let user = handlers.created.get(handler.0).cloned();
    drop(handlers);
    match (user, owner) {
        (Some(user), Owner::Comm(comm)) => user.call(Handle::<A, CommId>::new(comm), code),
        (Some(user), Owner::File(file)) => user.call(Handle::<A, FileId>::new(file), code),
        (Some(user), Owner::Session(session)) => user.call(Handle::<A, SessionId>::new(session), code),
        (Some(user), Owner::Win(window)) => user.call(Handle::<A, WinId>::new(window), code),
        (None, _) if handler == ErrhandlerId::RETURN => code,
        (None, _) if handler == ErrhandlerId::THROW && A::FOLLOWS_MPICH => code,
        (None, _) => end_job::<A>(code, &message()),
    }
}

pub fn create<K: Kind>(function: *mut c_void) -> Result<ErrhandlerId> {
    // SAFETY: the argument's C type is a function of this shape, and it is not null.
    let callback = unsafe {
        std::mem::transmute::<*mut c_void, Callback>(arg::pointer(function, "the function")?.as_ptr())
    };
    Ok(ErrhandlerId(HANDLERS.lock().created.insert(UserHandler {
        callback,
        state: None,
        language: Language::take(),
        kind: K::NUMBER,
        references: 1,
    })))
}

pub fn create_with_state<K: Kind>(
    function: *mut c_void,
    destructor: *mut c_void,
    state: *mut c_void,
) -> Result<ErrhandlerId> {
    let handler = create::<K>(function)?;
    // SAFETY: the C prototype gives the destructor its type.
    let state = Arc::new(unsafe { UserState::new(state, destructor) });
    HANDLERS.lock().created.get(handler.0).ok_or_else(freed::<ErrhandlerId>)?.state = Some(state);
    Ok(handler)
}

pub fn set<K: Kind>(owner: Owner, handler: ErrhandlerId) -> Result<()> {
    let mut handlers = HANDLERS.lock();
    handlers.check(handler, K::NUMBER)?;
    handlers.assign(owner, handler);
    drop(handlers);
    destroy_unused();
    Ok(())
}

pub fn get(owner: Owner) -> ErrhandlerId {
    let mut handlers = HANDLERS.lock();
    let handler = handlers.of(owner);
    handlers.retain(handler)
}

pub fn call<A: Abi>(procedure: &str, owner: Owner, code: c_int) {
    let text = || describe::<A>(code).map(|(_, text)| text).unwrap_or_default();
    invoke::<A>(responsible::<A>(owner), code, &|| {
        format!(
            "{procedure}: the program raised error code {code} \"{}\"",
            String::from_utf8_lossy(&text()).escape_debug()
        )
    });
}

fn comm_owner(comm: CommId) -> Result<Owner> {
    comm.check().map(|()| Owner::Comm(Some(comm)))
}

fn file_owner(file: Option<FileId>) -> Result<Owner> {
    file.map(file::find).transpose().map(|_| Owner::File(file))
}

pub fn comm_create_errhandler(function: *mut c_void) -> Result<ErrhandlerId> {
    create::<CommId>(function)
}

pub fn comm_set_errhandler(comm: CommId, handler: ErrhandlerId) -> Result<()> {
    set::<CommId>(comm_owner(comm)?, handler)
}

pub fn comm_get_errhandler(comm: CommId) -> Result<ErrhandlerId> {
    comm_owner(comm).map(get)
}

pub fn comm_call_errhandler<A: Abi>(comm: CommId, code: c_int) -> Result<()> {
    comm_owner(comm).map(|owner| call::<A>("MPI_Comm_call_errhandler", owner, code))
}

pub fn file_create_errhandler(function: *mut c_void) -> Result<ErrhandlerId> {
    create::<FileId>(function)
}

pub fn file_set_errhandler(file: Option<FileId>, handler: ErrhandlerId) -> Result<()> {
    set::<FileId>(file_owner(file)?, handler)
}

pub fn file_get_errhandler(file: Option<FileId>) -> Result<ErrhandlerId> {
    file_owner(file).map(get)
}

pub fn file_call_errhandler<A: Abi>(file: Option<FileId>, code: c_int) -> Result<()> {
    file_owner(file).map(|owner| call::<A>("MPI_File_call_errhandler", owner, code))
}

pub fn errhandler_free<A: Abi>(handle: &mut Handle<A, ErrhandlerId>) -> Result<()> {
    let handler = handle.get("errhandler")?;
    let mut handlers = HANDLERS.lock();
    if !handler.is_predefined() && handlers.created.get(handler.0).is_none() {
        return Err(freed::<ErrhandlerId>());
    }
    handlers.release(handler);
    drop(handlers);
    destroy_unused();
    handle.clear();
    Ok(())
}
