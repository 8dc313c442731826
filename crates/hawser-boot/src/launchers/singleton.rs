//! The launcher of a program that was started without one: a job of one rank.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Mutex;

use super::Backend;
use crate::NodeMap;
use crate::wire::RankInfo;

#[derive(Default)]
pub(super) struct Singleton {
    values: Mutex<BTreeMap<String, Vec<u8>>>,
}

impl Singleton {
    pub fn info() -> RankInfo {
        let host_name = hawser_sys::process::host_name();
        let universe_size = std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u32);
        RankInfo {
            rank: 0,
            nodes: NodeMap::new(&[0]),
            universe_size,
            app_number: 0,
            host_name,
            is_oversubscribed: false,
            parent: None,
        }
    }
}

impl Backend for Singleton {
    fn put(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.values.lock().unwrap().insert(key.into(), value.into());
        Ok(())
    }

    fn fence(&self) -> io::Result<()> {
        Ok(())
    }

    fn get(&self, rank: u32, key: &str) -> io::Result<Option<Vec<u8>>> {
        Ok(self.values.lock().unwrap().get(key).filter(|_| rank == 0).cloned())
    }

    fn abort(&self, _status: i32, _cause: &str, tell_user: &dyn Fn()) -> bool {
        tell_user();
        false
    }

    fn finalize(&self) -> io::Result<()> {
        Ok(())
    }

    fn hangup_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}
