//! Finds MPICH's predefined handles in machine code. They are ints, and so leave no symbol.
//!
//! A false find would refuse a good link, so only values and instructions that do not occur by chance count.

use std::sync::LazyLock;

use object::{Architecture, Object, ObjectSection, SectionKind};

/// It is also the `float` 512, so it counts only as the argument of a call.
const WORLD: u32 = 0x4400_0000;
const SELF: u32 = 0x4400_0001;
const ERRORS_RETURN: u32 = 0x5400_0001;

static DISTINCTIVE: LazyLock<Vec<u32>> = LazyLock::new(|| {
    let handles = hawser_gen::constant::predefined().into_iter().filter_map(|handle| handle.mpich);
    // The third byte of a basic datatype is its size.
    let is_datatype = |value: &u32| value >> 16 == 0x4c00 && value & 0xff00 != 0;
    handles.map(|value| value as u32).filter(is_datatype).chain([SELF, ERRORS_RETURN]).collect()
});

fn is_distinctive(value: u32) -> bool {
    matches!(value >> 16, 0x4400 | 0x4c00 | 0x5400) && DISTINCTIVE.contains(&value)
}

pub fn are_in<'data>(file: &impl Object<'data>) -> bool {
    file.sections().any(|section| {
        let bytes = || section.data().unwrap_or_default();
        match (section.kind(), file.architecture()) {
            (SectionKind::Text, Architecture::X86_64) => in_x86_code(bytes()),
            (SectionKind::Text, Architecture::Aarch64) => in_arm_code(&Vec::from_iter(words(bytes()))),
            (SectionKind::Data | SectionKind::ReadOnlyData, _) => {
                words(bytes()).any(|value| value >> 16 == 0x4c00 && is_distinctive(value))
            }
            // A member of MPICH's `MPI_Status`, in the debugging information.
            _ if section.name() == Ok(".debug_str") => {
                memchr::memmem::find(bytes(), b"count_hi_and_cancelled").is_some()
            }
            _ => false,
        }
    })
}

fn words(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word))
}

/// As the operand of a `push`, or of a `mov` to a register or to the stack.
fn in_x86_code(code: &[u8]) -> bool {
    code.array_windows().enumerate().any(|(at, operand)| match u32::from_le_bytes(*operand) {
        // A small offset looks like this one, so only the first, fifth and sixth arguments count.
        WORLD => matches!(code[..at], [.., 0xbf] | [.., 0x41, 0xb8 | 0xb9]),
        value => {
            is_distinctive(value)
                && matches!(
                    code[..at],
                    [.., 0x68 | 0xb8..=0xbf] | [.., 0xc7, 0x45, _] | [.., 0xc7, 0x44, 0x24, _]
                )
        }
    })
}

/// A constant is a `movz` of its lower half and a `movk` of its upper, or a `movz` of the upper alone.
fn in_arm_code(code: &[u32]) -> bool {
    const OPCODE: u32 = 0xffe0_0000;
    const MOVZ_LOW: u32 = 0x5280_0000;
    const MOVZ_HIGH: u32 = 0x52a0_0000;
    const MOVK_HIGH: u32 = 0x72a0_0000;
    const FMOV_FROM_REGISTER: u32 = 0x1e27_0000;
    /// The compiler puts other instructions between those that belong together.
    const REACH: usize = 8;
    let (half, register) = (|word: u32| word >> 5 & 0xffff, |word: u32| word & 0x1f);
    code.iter().enumerate().any(|(at, &word)| {
        let mut following = code[at + 1..].iter().copied().take(REACH);
        match word & OPCODE {
            MOVZ_LOW => following
                .find(|&next| next & OPCODE == MOVK_HIGH && register(next) == register(word))
                .is_some_and(|next| is_distinctive(half(next) << 16 | half(word))),
            MOVZ_HIGH if half(word) << 16 == WORLD && register(word) < 8 => {
                !following.any(|next| next & !0x1f == FMOV_FROM_REGISTER | register(word) << 5)
            }
            _ => false,
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arm_code_shows_a_datatype_and_the_world_but_not_the_float_512() {
        let (movz_w3_0405, movk_w3_4c00, movz_w0_4400, fmov_s0_w0, nop) =
            (0x5280_80a3, 0x72a9_8003, 0x52a8_8000, 0x1e27_0000, 0xd503_201f);
        assert!(in_arm_code(&[movz_w3_0405, nop, movk_w3_4c00]));
        assert!(!in_arm_code(&[movz_w3_0405, nop, movk_w3_4c00 + 1]));
        assert!(in_arm_code(&[movz_w0_4400, nop]));
        assert!(!in_arm_code(&[movz_w0_4400, nop, fmov_s0_w0]));
    }
}
