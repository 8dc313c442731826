//! Declaring a C library's structs and constants, so that a test can have the C compiler check them.

macro_rules! structs {
    ($($extent:ident $name:ident { $($field:ident $(as $path:literal)?: $type:ty),* $(,)? })*) => {
        $(#[repr(C)] #[derive(Clone, Copy)] pub struct $name { $(pub $field: $type),* })*

        /// C expressions that must all be true.
        #[cfg(test)]
        fn layout_claims() -> Vec<String> {
            let mut claims = Vec::new();
            $(
                let name = stringify!($name);
                let relation = if stringify!($extent) == "whole" { "==" } else { ">=" };
                claims.push(format!("sizeof(struct {name}) {relation} {}", size_of::<$name>()));
                $(
                    let field = [$($path,)? stringify!($field)][0];
                    if !field.starts_with("unused") {
                        let (offset, size) = (std::mem::offset_of!($name, $field), size_of::<$type>());
                        claims.push(format!("offsetof(struct {name}, {field}) == {offset}"));
                        claims.push(format!("sizeof(((struct {name} *)0)->{field}) == {size}"));
                    }
                )*
            )*
            claims
        }
    };
}

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        #[cfg(test)]
        fn constant_claims() -> Vec<String> {
            vec![$(format!("{} == {}", stringify!($name), $name)),*]
        }
    };
}

pub(crate) use {constants, structs};

/// Panics unless all `claims` hold after `headers`, which come with `packages`.
#[cfg(test)]
pub(crate) fn check(headers: &[&str], claims: &[String], packages: &str) {
    use std::io::Write;
    use std::process::{Command, Stdio};

    let mut source =
        String::from_iter(["stddef.h"].iter().chain(headers).map(|name| format!("#include <{name}>\n")));
    source.extend(claims.iter().map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n")));
    let mut compiler =
        Command::new("cc").args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success(), "see the compiler's messages; the headers are in {packages}");
}
