//! Has the C compiler compare our declarations with the installed PMIx headers.

#[path = "../../src/pmix/abi.rs"]
mod abi;

use std::mem::offset_of;
use std::path::Path;
use std::process::Command;

use abi::{ByteObject, Data, Info, Proc, Status, Value};

use crate::watchdog::watchdog;

/// The C types of the pointers in `Library`.
const SIGNATURES: [(&str, &str); 6] = [
    ("Init", "int (*)(pmix_proc_t *, pmix_info_t *, size_t)"),
    ("Finalize", "int (*)(const pmix_info_t *, size_t)"),
    ("Put", "int (*)(uint8_t, const char *, pmix_value_t *)"),
    ("Commit", "int (*)(void)"),
    ("Fence", "int (*)(const pmix_proc_t *, size_t, const pmix_info_t *, size_t)"),
    (
        "Get",
        "int (*)(const pmix_proc_t *, const char *, const pmix_info_t *, size_t, pmix_value_t **)",
    ),
];

fn size_of_field<T, F>(_: fn(&T) -> &F) -> usize {
    size_of::<F>()
}

/// C expressions that must be true.
fn claims() -> Vec<String> {
    let mut claims = Vec::new();
    macro_rules! numbers {
        ($($name:ident)*) => { $(claims.push(format!("(PMIX_{}) == {}", stringify!($name), abi::$name));)* };
    }
    macro_rules! strings {
        ($($name:ident)*) => { $(claims.push(format!("!strcmp(PMIX_{}, {:?})", stringify!($name), abi::$name));)* };
    }
    macro_rules! layout {
        ($ours:ty, $c:literal $(, $field:ident = $c_field:literal)*) => {
            claims.push(format!("sizeof({}) == {}", $c, size_of::<$ours>()));
            claims.push(format!("_Alignof({}) == {}", $c, align_of::<$ours>()));
            $(
                let size = size_of_field(|ours: &$ours| &ours.$field);
                claims.push(format!("sizeof((({} *)0)->{}) == {size}", $c, $c_field));
                claims.push(format!("offsetof({}, {}) == {}", $c, $c_field, offset_of!($ours, $field)));
            )*
        };
    }
    numbers!(SUCCESS BOOL INT UINT32 BYTE_OBJECT GLOBAL RANK_WILDCARD MAX_NSLEN MAX_KEYLEN);
    strings!(COLLECT_DATA JOB_SIZE TIMEOUT);
    layout!(Status, "pmix_status_t");
    layout!(Data, "__typeof__(((pmix_value_t *)0)->data)");
    layout!(Proc, "pmix_proc_t", nspace = "nspace", rank = "rank");
    layout!(ByteObject, "pmix_byte_object_t", bytes = "bytes", size = "size");
    layout!(Value, "pmix_value_t", kind = "type", data = "data");
    layout!(Info, "pmix_info_t", key = "key", flags = "flags", value = "value");
    for (name, signature) in
        SIGNATURES.into_iter().chain([("Error_string", "const char *(*)(int)")])
    {
        claims.push(format!("__builtin_types_compatible_p(__typeof__(&PMIx_{name}), {signature})"));
    }
    claims
}

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn our_declarations_match_the_installed_headers() {
    let _watchdog = watchdog();
    let checks = claims().into_iter().map(|claim| format!("if (!({claim})) puts({claim:?});\n"));
    let includes = ["stddef", "stdio", "string", "strings", "pmix"]
        .map(|name| format!("#include <{name}.h>\n"));
    let source =
        format!("{}int main(void) {{\n{}}}\n", includes.concat(), checks.collect::<String>());
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("pmix-header");
    std::fs::write(program.with_extension("c"), source).unwrap();
    let flags = run(Command::new("pkg-config").args(["--cflags", "pmix"]));
    run(Command::new("cc")
        .args(flags.split_whitespace())
        .arg(program.with_extension("c"))
        .arg("-o")
        .arg(&program));
    assert_eq!(run(&mut Command::new(program)), "", "these are false");
}
