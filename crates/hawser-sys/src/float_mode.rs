//! A thread's floating-point mode: how it rounds, and whether it flushes subnormal numbers to zero.
//!
//! Which exceptions trap is left out, since a thread of ours could not handle the signal.

use std::arch::asm;

/// Means the same in any process of the same architecture.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FloatMode(pub u16);

#[cfg(target_arch = "x86_64")]
impl FloatMode {
    /// MXCSR's DAZ, rounding and FTZ. The bits of the two registers do not overlap.
    const SSE: u16 = 0xe040;
    /// The x87's precision and rounding, which `long double` follows.
    const X87: u16 = 0x0f00;

    #[inline(always)]
    fn registers() -> (u32, u16) {
        let (mut sse, mut x87) = (0u32, 0u16);
        // SAFETY: each instruction stores a register in a variable of its size.
        unsafe {
            asm!("stmxcsr [{}]", "fnstcw [{}]", in(reg) &mut sse, in(reg) &mut x87, options(nostack, preserves_flags));
        }
        (sse, x87)
    }

    #[inline(always)]
    pub fn current() -> Self {
        let (sse, x87) = Self::registers();
        Self(sse as u16 & Self::SSE | x87 & Self::X87)
    }

    fn set(self) {
        let (sse, x87) = Self::registers();
        let sse = sse & !u32::from(Self::SSE) | u32::from(self.0 & Self::SSE);
        let x87 = x87 & !Self::X87 | self.0 & Self::X87;
        // SAFETY: only bits that a program may set change, and only reduction kernels run until they change back.
        unsafe { asm!("ldmxcsr [{}]", "fldcw [{}]", in(reg) &sse, in(reg) &x87, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
impl FloatMode {
    /// FPCR's FZ16, RMode, FZ, DN and AHP, from bit 16.
    const BITS: u16 = 0x07c8;

    #[inline(always)]
    fn register() -> u64 {
        let control;
        // SAFETY: it only reads the register.
        unsafe { asm!("mrs {}, fpcr", out(reg) control, options(nostack, preserves_flags)) };
        control
    }

    #[inline(always)]
    pub fn current() -> Self {
        Self((Self::register() >> 16) as u16 & Self::BITS)
    }

    fn set(self) {
        let control =
            Self::register() & !(u64::from(Self::BITS) << 16) | u64::from(self.0 & Self::BITS) << 16;
        // SAFETY: only bits that a program may set change, and only reduction kernels run until they change back.
        unsafe { asm!("msr fpcr, {}", in(reg) control, options(nostack)) };
    }
}

impl FloatMode {
    /// Runs `work` in this mode. Its arithmetic must be on memory, which the compiler keeps between the switches.
    #[inline(always)]
    pub fn during<T>(self, work: impl FnOnce() -> T) -> T {
        let own = Self::current();
        if own != self {
            self.set();
        }
        let outcome = work();
        if own != self {
            own.set();
        }
        outcome
    }
}
