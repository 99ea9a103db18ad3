//! The CPU kernels. Each output has one order of sums, whatever the batch, the team or the instruction set.

pub mod attention;
mod cores;
mod fma;
mod isa;
mod math;
pub mod matmul;
mod measure;
mod memory;
pub mod recurrent;
mod rows;
mod team;
#[cfg(test)]
pub(crate) mod testing;

pub use cores::performance_cores;
pub use isa::Isa;
pub use measure::Peaks;
pub use memory::{Buffer, MappedFile};
pub use team::{BusySpan, SCRATCH_BYTES, Team};

/// A kernel or instruction set that does not exist, or that this processor lacks.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ChoiceError(String);

/// One named way to do an op.
#[derive(Debug)]
pub struct Variant<K: 'static> {
    /// What `--kernel OP=NAME` calls it.
    pub name: &'static str,
    /// Whether it is batch-invariant: a token's result is the same in any batch. If not, only its accuracy is tested.
    pub exact: bool,
    /// The op's entry point.
    pub kernel: K,
}

/// The instruction set, and the variant of each op that has several.
#[derive(Clone, Copy, Debug)]
pub struct Kernels {
    isa: Isa,
    matmul: &'static Variant<matmul::Bind>,
    attention: &'static Variant<attention::Attend>,
}

impl Kernels {
    /// The default variants on `isa`.
    pub fn new(isa: Isa) -> Kernels {
        Kernels { isa, matmul: &matmul::VARIANTS[0], attention: &attention::VARIANTS[0] }
    }

    /// The default variants on the instruction set that `TALLOW_ISA` names, or else the fastest.
    pub fn from_env() -> Result<Kernels, ChoiceError> {
        let wanted = std::env::var_os("TALLOW_ISA").unwrap_or_default().to_string_lossy().trim().to_lowercase();
        if wanted.is_empty() {
            return Ok(Kernels::new(Isa::best()));
        }
        // Looking further would ask the system for AMX, which holds for the whole process.
        if let Some(isa) = Isa::automatic().find(|isa| isa.name() == wanted) {
            return Ok(Kernels::new(isa));
        }
        let available = Isa::available();
        available.iter().find(|isa| isa.name() == wanted).map(|&isa| Kernels::new(isa)).ok_or_else(|| {
            let names = available.iter().map(|isa| isa.name()).collect::<Vec<_>>().join(", ");
            ChoiceError(format!(
                "TALLOW_ISA is {wanted:?}, but this processor has only {names}. Name one, or unset it."
            ))
        })
    }

    /// The instruction set.
    pub fn isa(&self) -> Isa {
        self.isa
    }

    /// Every `OP=NAME`, each op's default first.
    pub fn choices() -> Vec<String> {
        let matmul = matmul::VARIANTS.iter().map(|variant| format!("matmul={}", variant.name));
        matmul.chain(attention::VARIANTS.iter().map(|variant| format!("attention={}", variant.name))).collect()
    }

    /// Picks a variant, given as `OP=NAME`.
    pub fn choose(self, choice: &str) -> Result<Kernels, ChoiceError> {
        fn named<K>(variants: &'static [Variant<K>], name: &str) -> Option<&'static Variant<K>> {
            variants.iter().find(|variant| variant.name == name)
        }
        let chosen = match choice.split_once('=') {
            Some(("matmul", name)) => named(matmul::VARIANTS, name).map(|matmul| Kernels { matmul, ..self }),
            Some(("attention", name)) => {
                named(attention::VARIANTS, name).map(|attention| Kernels { attention, ..self })
            }
            _ => None,
        };
        chosen.ok_or_else(|| {
            ChoiceError(format!("there is no kernel {choice:?}. Choose from {}.", Kernels::choices().join(", ")))
        })
    }

    /// Whether every chosen variant gives a token the same bits in any batch.
    pub fn exact(&self) -> bool {
        self.matmul.exact && self.attention.exact
    }
}
