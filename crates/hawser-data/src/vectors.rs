//! Which vector instructions this processor has.

/// Each level includes the ones before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Vectors {
    /// What every processor of the architecture has: SSE2, or NEON.
    Plain,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Vectors {
    /// The widest that are worth using. Processors before VBMI2 lower their clock after AVX-512, which the
    /// application would pay for.
    #[inline]
    pub fn widest() -> Self {
        static WIDEST: std::sync::LazyLock<Vectors> = std::sync::LazyLock::new(|| match Vectors::present() {
            #[cfg(target_arch = "x86_64")]
            Vectors::Avx512 if !is_x86_feature_detected!("avx512vbmi2") => Vectors::Avx2,
            present => present,
        });
        *WIDEST
    }

    pub fn present() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            let has_512 = is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512dq");
            return if has_512 { Self::Avx512 } else { Self::Avx2 };
        }
        Self::Plain
    }
}
