//! Attributes of communicators and datatypes, and their keys.
//!
//! An attribute keeps its key's callbacks alive, so freeing a key that is in use is harmless. A key remembers
//! the language of its callbacks, and a value the language that set it (MPI 5.0, section 19.3.7).

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::{c_int, c_void};
use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};

use hawser_core::runtime::launcher;
use hawser_core::{CommId, MAX_TAG, TypeId};
use hawser_proto::{Result, error};

use crate::abi::Abi;
use crate::body::error_codes;
use crate::body::name::Object;
use crate::failure::{Failure, Outcome};
use crate::handle::Handle;
use crate::language::Language;
use crate::ordered::Ordered;
use crate::registry::{Global, Registry};

type Address = *mut c_void;
type CopyCallback<H> = unsafe extern "C" fn(H, c_int, Address, Address, &mut Address, &mut c_int) -> c_int;
type DeleteCallback<H> = unsafe extern "C" fn(H, c_int, Address, Address) -> c_int;
// An `isize` also serves where MPI-1 has a default integer, since every target is little-endian.
type FortranCopyCallback =
    unsafe extern "C" fn(&c_int, &c_int, &isize, &isize, &mut isize, &mut c_int, &mut c_int);
type FortranDeleteCallback = unsafe extern "C" fn(&c_int, &c_int, &isize, &isize, &mut c_int);

/// Where the predefined callbacks are not functions, these addresses stand for them.
const NULL_FN: usize = 0;
const DUP_FN: usize = 1;

/// The user's pointers are kept as addresses, because any thread may come to use them.
#[derive(Clone, Copy)]
struct Keyval {
    kind: u8,
    language: Language,
    copy: usize,
    delete: usize,
    extra_state: usize,
}

#[derive(Clone)]
enum Value {
    Address(usize),
    /// Fortran set it, and C sees its address.
    Integer(Arc<isize>),
}

impl Value {
    fn new(language: Language, word: usize) -> Self {
        match language {
            Language::C => Self::Address(word),
            Language::Fortran => Self::Integer(Arc::new(word as isize)),
            Language::Fortran77 => Self::Integer(Arc::new(word as c_int as isize)),
        }
    }

    fn seen_from(&self, language: Language) -> usize {
        match self {
            Self::Address(address) => *address,
            Self::Integer(integer) if language == Language::C => Arc::as_ptr(integer).expose_provenance(),
            Self::Integer(integer) => **integer as usize,
        }
    }
}

#[derive(Clone)]
pub struct Attribute {
    key: c_int,
    keyval: Keyval,
    value: Value,
}

static KEYVALS: Global<Registry<Keyval>> = Global::new(Registry::new());
/// How many objects of a kind have each key.
static USES: Global<BTreeMap<(u8, c_int), usize>> = Global::new(BTreeMap::new());

/// One object's, oldest first.
pub type Attributes = Ordered<c_int, Attribute>;

fn detach<K: Object>(object: K, key: c_int) {
    if object.with_labels(|labels| labels.attributes.remove(&key).is_some()) == Ok(true)
        && let Entry::Occupied(mut uses) = USES.lock().entry((K::NUMBER, key))
    {
        *uses.get_mut() -= 1;
        if *uses.get() == 0 {
            uses.remove();
        }
    }
}

impl Attribute {
    fn attach<K: Object>(self, object: K) -> Result<()> {
        let key = self.key;
        if object.with_labels(|labels| labels.attributes.insert(key, self).is_none())? {
            *USES.lock().entry((K::NUMBER, key)).or_default() += 1;
        }
        Ok(())
    }

    /// The attribute stays if its callback fails.
    fn delete<A: Abi, K: Object>(self, object: K) -> Outcome<()> {
        let Keyval { language, delete, extra_state, .. } = self.keyval;
        if delete != NULL_FN {
            let (handle, value) = (Handle::<A, K>::new(object), self.value.seen_from(language));
            let [callback, value, extra_state]: [Address; 3] =
                [delete, value, extra_state].map(with_exposed_provenance_mut);
            let mut code = 0;
            // SAFETY: the user gave this function, in this language, as a delete callback for this kind of object.
            unsafe {
                if language == Language::C {
                    let callback = std::mem::transmute::<Address, DeleteCallback<Handle<A, K>>>(callback);
                    code = callback(handle, self.key, value, extra_state);
                } else {
                    let callback = std::mem::transmute::<Address, FortranDeleteCallback>(callback);
                    callback(
                        &handle.to_int(),
                        &self.key,
                        &(value as isize),
                        &(extra_state as isize),
                        &mut code,
                    );
                }
            }
            Failure::check_callback(code, "an attribute's delete callback")?;
        }
        detach(object, self.key);
        Ok(())
    }

    /// What a duplicate of `object` gets.
    fn copy<A: Abi, K: Object>(self, object: K) -> Outcome<Option<Self>> {
        let Keyval { language, copy, extra_state, .. } = self.keyval;
        if matches!(copy, NULL_FN | DUP_FN) {
            return Ok((copy == DUP_FN).then_some(self));
        }
        let (handle, original) = (Handle::<A, K>::new(object), self.value.seen_from(language));
        let [callback, value, extra_state]: [Address; 3] =
            [copy, original, extra_state].map(with_exposed_provenance_mut);
        let (mut keep, mut code) = (0, 0);
        // SAFETY: the user gave this function, in this language, as a copy callback for this kind of object.
        let copy = unsafe {
            if language == Language::C {
                let callback = std::mem::transmute::<Address, CopyCallback<Handle<A, K>>>(callback);
                let mut copy = std::ptr::null_mut();
                code = callback(handle, self.key, extra_state, value, &mut copy, &mut keep);
                copy.expose_provenance()
            } else {
                let callback = std::mem::transmute::<Address, FortranCopyCallback>(callback);
                let (extra_state, value, mut copy) = (extra_state as isize, value as isize, 0);
                callback(&handle.to_int(), &self.key, &extra_state, &value, &mut copy, &mut keep, &mut code);
                copy as usize
            }
        };
        Failure::check_callback(code, "an attribute's copy callback")?;
        // What was passed through unchanged is still a value of the language that set it.
        let value = if copy == original { self.value } else { Value::new(language, copy) };
        Ok((keep != 0).then_some(Self { value, ..self }))
    }
}

fn all_of(object: impl Object) -> Vec<Attribute> {
    object.with_labels(|labels| labels.attributes.values().cloned().collect()).unwrap_or_default()
}

/// If a callback fails, the copies made so far are deleted again.
pub fn copy_all<A: Abi, K: Object>(from: K, to: K) -> Outcome<()> {
    let copied = all_of(from).into_iter().try_for_each(|attribute| {
        if let Some(copy) = attribute.copy::<A, K>(from)? {
            copy.attach(to)?;
        }
        Ok(())
    });
    if copied.is_err() && delete_all::<A, K>(to).is_err() {
        all_of(to).iter().for_each(|left| detach(to, left.key));
    }
    copied
}

/// Newest first, as `MPI_Finalize` requires of `MPI_COMM_SELF`. A callback may add or delete others.
pub fn delete_all<A: Abi, K: Object>(object: K) -> Outcome<()> {
    let newest = || object.with_labels(|labels| labels.attributes.values().next_back().cloned()).ok()?;
    while let Some(attribute) = newest() {
        attribute.delete::<A, K>(object)?;
    }
    Ok(())
}

fn keyval<K: Object>(key: c_int) -> Result<Keyval> {
    let keyval = KEYVALS.lock().get(key as u32).copied().filter(|keyval| keyval.kind == K::NUMBER);
    keyval.ok_or_else(|| error!(Keyval, "{key} is not a key that was created for a {}'s attributes", K::NOUN))
}

/// The callbacks of `key`, and the attribute that `object` has under it.
fn find<K: Object>(object: K, key: c_int) -> Result<(Keyval, Option<Attribute>)> {
    object.check()?;
    let found = object.with_labels(|labels| labels.attributes.get(&key).cloned())?;
    Ok((found.as_ref().map_or_else(|| keyval::<K>(key), |attribute| Ok(attribute.keyval))?, found))
}

pub fn create_keyval<K: Object>(copy: Address, delete: Address, extra_state: Address) -> Result<u32> {
    let [copy, delete, extra_state] = [copy, delete, extra_state].map(Address::expose_provenance);
    Ok(KEYVALS.lock().insert(Keyval {
        kind: K::NUMBER,
        language: Language::take(),
        copy,
        delete,
        extra_state,
    }))
}

pub fn free_keyval<A: Abi, K: Object>(key: &mut c_int) -> Result<()> {
    // A key lasts while attributes use it, and libraries free it again from each one's delete callback.
    if !USES.lock().contains_key(&(K::NUMBER, *key)) {
        keyval::<K>(*key)?;
    }
    KEYVALS.lock().remove(*key as u32);
    *key = A::KEYVAL_INVALID;
    Ok(())
}

pub fn comm_create_keyval(copy: Address, delete: Address, extra_state: Address) -> Result<u32> {
    create_keyval::<CommId>(copy, delete, extra_state)
}

pub fn type_create_keyval(copy: Address, delete: Address, extra_state: Address) -> Result<u32> {
    create_keyval::<TypeId>(copy, delete, extra_state)
}

pub fn comm_free_keyval<A: Abi>(key: &mut c_int) -> Result<()> {
    free_keyval::<A, CommId>(key)
}

pub fn type_free_keyval<A: Abi>(key: &mut c_int) -> Result<()> {
    free_keyval::<A, TypeId>(key)
}

pub fn set_attr<A: Abi>(object: impl Object, key: c_int, value: Address) -> Outcome<()> {
    let value = Value::new(Language::take(), value.expose_provenance());
    let (keyval, old) = find(object, key)?;
    old.map_or(Ok(()), |old| old.delete::<A, _>(object))?;
    Attribute { key, keyval, value }.attach(object)?;
    Ok(())
}

pub fn delete_attr<A: Abi>(object: impl Object, key: c_int) -> Outcome<()> {
    find(object, key)?.1.map_or(Ok(()), |old| old.delete::<A, _>(object))
}

pub fn get_attr(object: impl Object, key: c_int, value: &mut Address) -> Result<bool> {
    let Some(attribute) = find(object, key)?.1 else { return Ok(false) };
    *value = with_exposed_provenance_mut(attribute.value.seen_from(Language::take()));
    Ok(true)
}

/// The predefined attributes are on every communicator, since libraries ask their own for `MPI_TAG_UB`.
pub fn comm_get_attr<A: Abi>(comm: CommId, key: c_int, value: &mut Address) -> Result<bool> {
    /// C gets the address of an int. Each stands alone, so none needs an ordering.
    static CELLS: [AtomicI32; 7] = [const { AtomicI32::new(0) }; 7];
    let predefined: [(c_int, c_int); 7] = [
        (A::TAG_UB, MAX_TAG),
        (A::HOST, A::PROC_NULL),
        (A::IO, A::ANY_SOURCE),
        (A::WTIME_IS_GLOBAL, 0),
        (A::APPNUM, launcher().app_number() as c_int),
        (A::UNIVERSE_SIZE, launcher().universe_size() as c_int),
        (A::LASTUSEDCODE, error_codes::last_used_code::<A>()),
    ];
    let Some(((_, current), cell)) = predefined.iter().zip(&CELLS).find(|((known, _), _)| *known == key)
    else {
        return get_attr(comm, key, value);
    };
    comm.check()?;
    cell.store(*current, Ordering::Relaxed);
    *value = cell.as_ptr().cast();
    Ok(true)
}
