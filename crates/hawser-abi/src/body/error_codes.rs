//! Error codes, classes and strings. Each of Hawser's own codes is a class, so programs may compare directly.

use std::collections::BTreeMap;
use std::ffi::c_int;

use hawser_proto::{ErrorClass, Result, error};

use crate::abi::Abi;
use crate::arg::Text;
use crate::registry::Global;

/// A row of the table of error classes.
pub struct ClassRow {
    pub class: ErrorClass,
    pub code: c_int,
    pub name: &'static str,
    pub text: &'static str,
}

/// A class or code that the user added.
struct Added {
    class: c_int,
    text: Option<Vec<u8>>,
}

static ADDED: Global<BTreeMap<c_int, Added>> = Global::new(BTreeMap::new());

pub fn row_of<A: Abi>(class: ErrorClass) -> &'static ClassRow {
    let find = |class| A::ERROR_CLASSES.iter().find(|row| row.class == class);
    // Before MPI 4.1 a bad error handler was a bad argument.
    let older = if class == ErrorClass::Errhandler { ErrorClass::Arg } else { ErrorClass::Other };
    find(class).or_else(|| find(older)).expect("every ABI has the classes of MPI-1")
}

/// `MPI_LASTUSEDCODE`.
pub fn last_used_code<A: Abi>() -> c_int {
    ADDED.lock().keys().next_back().copied().unwrap_or(A::ERR_LASTCODE)
}

/// The class of `code`, and its description.
pub fn describe<A: Abi>(code: c_int) -> Result<(c_int, Vec<u8>)> {
    let text = match A::ERROR_CLASSES.iter().find(|row| row.code == code) {
        Some(row) => format!("{}: {}", row.name, row.text),
        None if code == A::SUCCESS => "MPI_SUCCESS: no error".to_owned(),
        None if code == A::ERR_LASTCODE => "MPI_ERR_LASTCODE: the highest predefined error code".to_owned(),
        // The peers' own classes, and the tool interface's codes.
        None if (0..A::ERR_LASTCODE.min(128)).contains(&code)
            || (A::T_ERR_CANNOT_INIT..=A::T_ERR_PVAR_NO_ATOMIC).contains(&code) =>
        {
            format!("error class {code}")
        }
        None => {
            let added = ADDED.lock();
            let added = added.get(&code).ok_or_else(|| error!(Arg, "{code} is not an error code"))?;
            return Ok((added.class, added.text.clone().unwrap_or_default()));
        }
    };
    Ok((code, text.into_bytes()))
}

pub fn error_class<A: Abi>(code: c_int) -> Result<c_int> {
    Ok(describe::<A>(code)?.0)
}

pub fn error_string<A: Abi>(code: c_int, out: Text) -> Result<usize> {
    out.write(&describe::<A>(code)?.1, A::MAX_ERROR_STRING as usize)
}

fn add<A: Abi>(class: Option<c_int>) -> c_int {
    let mut added = ADDED.lock();
    let code = added.keys().next_back().unwrap_or(&A::ERR_LASTCODE) + 1;
    added.insert(code, Added { class: class.unwrap_or(code), text: None });
    code
}

pub fn add_error_class<A: Abi>() -> Result<c_int> {
    Ok(add::<A>(None))
}

pub fn add_error_code<A: Abi>(class: c_int) -> Result<c_int> {
    if error_class::<A>(class)? != class {
        return Err(error!(Arg, "{class} is an error code, not a class"));
    }
    Ok(add::<A>(Some(class)))
}

fn not_added(code: c_int) -> hawser_proto::Error {
    error!(Arg, "{code} did not come from MPI_Add_error_class or MPI_Add_error_code")
}

pub fn add_error_string<A: Abi>(code: c_int, text: &[u8]) -> Result<()> {
    let longest = A::MAX_ERROR_STRING as usize - 1;
    if text.len() > longest {
        return Err(error!(Arg, "the string has {} bytes, and the limit is {longest}", text.len()));
    }
    ADDED.lock().get_mut(&code).ok_or_else(|| not_added(code))?.text = Some(text.to_vec());
    Ok(())
}

pub fn remove_error_string(code: c_int) -> Result<()> {
    let text = ADDED.lock().get_mut(&code).ok_or_else(|| not_added(code))?.text.take();
    text.map(drop).ok_or_else(|| error!(Arg, "error code {code} has no string"))
}

pub fn remove_error_class(class: c_int) -> Result<()> {
    remove(class, true)
}

pub fn remove_error_code(code: c_int) -> Result<()> {
    remove(code, false)
}

fn remove(code: c_int, is_class: bool) -> Result<()> {
    let mut added = ADDED.lock();
    let entry = added.get(&code).ok_or_else(|| not_added(code))?;
    if (entry.class == code) != is_class {
        return Err(error!(
            Arg,
            "{code} is not an error {}",
            if is_class { "class" } else { "code but a class" }
        ));
    }
    if entry.text.is_some() || added.iter().any(|(&other, entry)| other != code && entry.class == code) {
        return Err(error!(Arg, "{code} still has a string or codes of its own; remove those first"));
    }
    added.remove(&code);
    Ok(())
}
