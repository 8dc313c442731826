//! Names in the Itanium C++ ABI, for the few kinds of type that the bindings have.

#[derive(Clone, PartialEq)]
pub enum Type {
    /// By its code, such as `i` for `int`.
    Builtin(char),
    /// In namespace `MPI`.
    Class(&'static str),
    /// By the code of the operator: `P` for a pointer, `R` for a reference, `K` for `const`, `A3_` for an array of 3.
    Derived(&'static str, Box<Type>),
}

impl Type {
    /// The operators are given outermost first.
    pub fn behind(self, operators: &[&'static str]) -> Type {
        operators.iter().rev().fold(self, |inner, operator| Type::Derived(operator, Box::new(inner)))
    }

    /// A type that is in `seen` is written as its place there. The namespace has the place before the first.
    fn encode(&self, seen: &mut Vec<Type>) -> String {
        if let Some(place) = seen.iter().position(|earlier| earlier == self) {
            return format!("S{}_", char::from_digit(place as u32, 36).expect("few").to_ascii_uppercase());
        }
        let text = match self {
            Type::Builtin(code) => return code.to_string(),
            Type::Class(name) => format!("NS_{}E", counted(name)),
            Type::Derived(operator, inner) => format!("{operator}{}", inner.encode(seen)),
        };
        seen.push(self.clone());
        text
    }
}

fn counted(name: &str) -> String {
    format!("{}{name}", name.len())
}

/// A class or a variable of namespace `MPI`, as it follows `_Z` or the prefix of a table.
pub fn scoped(name: &str) -> String {
    format!("N3MPI{}E", counted(name))
}

/// The three destructors of a class, with the one that also frees the object first.
pub fn destructors(class: &str) -> [String; 3] {
    [0, 1, 2].map(|kind| format!("_ZN3MPI{}D{kind}Ev", counted(class)))
}

pub fn function(class: Option<&'static str>, name: &str, is_const: bool, parameters: &[Type]) -> String {
    let mut seen = Vec::from_iter(class.map(Type::Class));
    let encoded: String = parameters.iter().map(|each| each.encode(&mut seen)).collect();
    format!(
        "_ZN{}3MPI{}{}E{}",
        if is_const { "K" } else { "" },
        class.map(counted).unwrap_or_default(),
        counted(name),
        if encoded.is_empty() { "v" } else { &encoded }
    )
}
