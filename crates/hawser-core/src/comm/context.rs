//! Contexts, which keep the messages of one communicator apart from all others.

/// One rank draws a new communicator's context at random, so creation needs no agreement loop and
/// contexts stay distinct across jobs. The low bits tell the kinds of traffic apart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Context(pub u64);

impl Context {
    const KINDS: u64 = 8;
    pub const WORLD: Self = Self(0);
    pub const SELF: Self = Self(Self::KINDS);

    pub fn random(rng: &mut fastrand::Rng) -> Self {
        Self(rng.u64(2 * Self::KINDS..) / Self::KINDS * Self::KINDS)
    }

    /// The context that every process which knows `facts` works out alone.
    pub fn derived(facts: &[u8]) -> Self {
        let digest = hmac_sha256::Hash::hash(facts);
        let seed = u64::from_le_bytes(*digest.first_chunk().expect("a digest has 32 bytes"));
        Self::random(&mut fastrand::Rng::with_seed(seed))
    }

    #[inline(always)]
    pub fn point_to_point(self) -> u64 {
        self.0
    }

    #[inline(always)]
    pub fn collective(self) -> u64 {
        self.0 + 1
    }

    pub fn base_of(context: u64) -> u64 {
        context / Self::KINDS * Self::KINDS
    }

    pub fn is_collective(context: u64) -> bool {
        Self(Self::base_of(context)).collective() == context
    }

    /// For collectives that only some of the members call.
    pub fn subgroup(self) -> u64 {
        self.0 + 2
    }

    /// Persistent collectives keep their tags for good, which the others' would wrap around to.
    pub fn persistent(self) -> u64 {
        self.0 + 3
    }

    /// For two members that lead groups of their own.
    pub fn leaders(self) -> u64 {
        self.0 + 4
    }

    /// In a context that has been derived for one pair of partitioned requests.
    pub fn partitioned(self) -> u64 {
        self.0 + 5
    }

    #[inline(always)]
    pub fn is_partitioned(context: u64) -> bool {
        Self(Self::base_of(context)).partitioned() == context
    }
}
