//! Loom's types where ours must start as constants or as zeroed memory.

use std::cell::Cell;

use loom::sync::atomic;

pub type AtomicBool = Zeroed<atomic::AtomicBool>;
pub type AtomicU32 = Zeroed<atomic::AtomicU32>;
pub type AtomicU64 = Zeroed<atomic::AtomicU64>;
pub type AtomicUsize = Zeroed<atomic::AtomicUsize>;

/// Made on first use, which loom takes for a write. So a model uses each one before it starts a thread.
pub struct Zeroed<T: 'static>(Cell<Option<&'static T>>);

impl<T> Zeroed<T> {
    pub const fn new(_zero: impl Copy) -> Self {
        Self(Cell::new(None))
    }
}

impl<T: Default> std::ops::Deref for Zeroed<T> {
    type Target = T;

    fn deref(&self) -> &T {
        let made = self.0.get().unwrap_or_else(|| Box::leak(Box::default()));
        self.0.set(Some(made));
        made
    }
}
