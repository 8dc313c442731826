//! The tool information interface (MPI 5.0, section 15.3): our settings, counters and link events.
//!
//! Its procedures return their own codes, and never call an error handler.

pub mod control;
pub mod event;
pub mod performance;

use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering};

use hawser_boot::SETTINGS;
use hawser_proto::{Error, Result, error};

use crate::abi::Abi;
use crate::arg::Text;
use crate::failure::Failure;

/// Any of this interface's handles. Zero is the null one on every ABI.
type Token = i64;
/// The length of a string result, on the way in and on the way out. Null asks for no string.
type Length<'a> = Option<&'a mut c_int>;

/// Only a count: nothing else is published through it.
static INITIALIZATIONS: AtomicUsize = AtomicUsize::new(0);

const CATEGORY: &str = "hawser";
/// The one enumeration, which names the elements of an event.
const ELEMENT_NAMES: Token = 1;

fn refusal(code: c_int) -> Error {
    error!(Other, "the tool interface refuses").with_code(code)
}

#[cold]
pub fn code_of<A: Abi>(Failure(failure): Failure) -> c_int {
    failure.error.code().unwrap_or(A::T_ERR_INVALID)
}

pub fn require_initialized<A: Abi>() -> Result<()> {
    if INITIALIZATIONS.load(Ordering::Relaxed) > 0 { Ok(()) } else { Err(refusal(A::T_ERR_NOT_INITIALIZED)) }
}

fn nth<A: Abi, T>(items: &[T], index: c_int) -> Result<&T> {
    usize::try_from(index)
        .ok()
        .and_then(|index| items.get(index))
        .ok_or_else(|| refusal(A::T_ERR_INVALID_INDEX))
}

fn index_of<'a, A: Abi>(mut names: impl Iterator<Item = &'a str>, name: &[u8]) -> Result<usize> {
    names.position(|known| known.as_bytes() == name).ok_or_else(|| refusal(A::T_ERR_INVALID_NAME))
}

fn give(text: &str, out: Text, length: Length) {
    let Some(length) = length else { return };
    // With no room or no buffer, the length that would be needed is the answer.
    let written = usize::try_from(*length)
        .ok()
        .filter(|&room| room > 0)
        .and_then(|room| out.write(text.as_bytes(), room).ok());
    *length = written.unwrap_or(text.len()) as c_int + 1;
}

/// Hawser is always thread-safe.
pub fn t_init_thread<A: Abi>(_required: c_int) -> Result<c_int> {
    INITIALIZATIONS.fetch_add(1, Ordering::Relaxed);
    Ok(A::THREAD_MULTIPLE)
}

pub fn t_finalize<A: Abi>() -> Result<()> {
    let lowered =
        INITIALIZATIONS.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |count| count.checked_sub(1));
    lowered.map(drop).map_err(|_| refusal(A::T_ERR_NOT_INITIALIZED))
}

fn check_enum<A: Abi>(token: Token) -> Result<()> {
    if token == ELEMENT_NAMES { Ok(()) } else { Err(refusal(A::T_ERR_INVALID_HANDLE)) }
}

pub fn t_enum_get_info<A: Abi>(token: Token, name: Text, length: Length) -> Result<usize> {
    check_enum::<A>(token)?;
    give("link_change_elements", name, length);
    Ok(event::ELEMENTS.len())
}

pub fn t_enum_get_item<A: Abi>(token: Token, index: c_int, name: Text, length: Length) -> Result<c_int> {
    check_enum::<A>(token)?;
    give(nth::<A, _>(&event::ELEMENTS, index)?, name, length);
    Ok(index)
}

pub fn t_category_get_num<A: Abi>() -> Result<usize> {
    Ok(1)
}

/// The category never changes.
pub fn t_category_changed<A: Abi>() -> Result<c_int> {
    Ok(0)
}

pub fn t_category_get_index<A: Abi>(name: &[u8]) -> Result<usize> {
    index_of::<A>([CATEGORY].into_iter(), name)
}

pub fn t_category_get_info<A: Abi>(
    index: c_int,
    name: Text,
    name_length: Length,
    description: Text,
    description_length: Length,
) -> Result<(usize, usize, usize)> {
    give(nth::<A, _>(&[CATEGORY], index)?, name, name_length);
    give("Every setting, counter and event of Hawser.", description, description_length);
    Ok((SETTINGS.len(), performance::VARIABLES.len(), 0))
}

pub fn t_category_get_num_events<A: Abi>(index: c_int) -> Result<usize> {
    nth::<A, _>(&[CATEGORY], index).and(Ok(event::EVENTS.len()))
}

macro_rules! members {
    ($($name:ident $count:expr,)+) => {$(
        pub fn $name<A: Abi>(index: c_int, _room: usize, out: &mut [c_int]) -> Result<()> {
            nth::<A, _>(&[CATEGORY], index)?;
            out.iter_mut().take($count).zip(0..).for_each(|(out, member)| *out = member);
            Ok(())
        }
    )+};
}

members! {
    t_category_get_cvars SETTINGS.len(),
    t_category_get_pvars performance::VARIABLES.len(),
    t_category_get_events event::EVENTS.len(),
    t_category_get_categories 0,
}
