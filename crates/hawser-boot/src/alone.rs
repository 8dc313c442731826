//! The launcher of a program that was started without one: a job of one rank.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::sync::Mutex;

use crate::BootError;
use crate::launcher::Service;
use crate::wire::Place;

#[derive(Default)]
pub(crate) struct Alone {
    values: Mutex<BTreeMap<String, Vec<u8>>>,
}

impl Alone {
    pub(crate) fn place() -> Place {
        let host_name = hawser_sys::process::host_name();
        let universe_size = std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u32);
        Place {
            rank: 0,
            nodes: vec![0],
            universe_size,
            app_number: 0,
            host_name,
            crowded: false,
            parent: None,
        }
    }
}

impl Service for Alone {
    fn put(&self, key: &str, value: &[u8]) -> Result<(), BootError> {
        self.values.lock().unwrap().insert(key.into(), value.into());
        Ok(())
    }

    fn fence(&self) -> Result<(), BootError> {
        Ok(())
    }

    fn get(&self, rank: u32, key: &str) -> Result<Option<Vec<u8>>, BootError> {
        Ok(self.values.lock().unwrap().get(key).filter(|_| rank == 0).cloned())
    }

    fn abort(&self, _status: i32, _cause: &str) -> bool {
        false
    }

    fn finalize(&self) -> Result<(), BootError> {
        Ok(())
    }

    fn hangup_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}
