//! Generates one module for each Rust sample in the README and the manual.

#[path = "../hallpass-test-support/src/manual.rs"]
mod manual;

use std::path::Path;

fn main() {
    for path in ["README.md", "docs", "examples/shop/README.md"] {
        println!("cargo::rerun-if-changed=../../{path}");
    }
    let mut modules = String::new();
    for (index, (page, code)) in manual::list_samples("rust").into_iter().enumerate() {
        let page = page.to_lowercase().replace(['/', '-', '.'], "_");
        let body = match () {
            () if code.contains("fn main()") => {
                format!("{code} #[test] fn runs() {{ main().unwrap() }}")
            }
            () if code.contains("#[tokio::test") => code,
            () => format!(
                "use crate::*; fragment! {{ locks pool attempt payment_key request {{\n{code}}} }}"
            ),
        };
        modules += &format!("mod {page}_{index} {{\n{body}\n}}\n");
    }
    let output_directory = std::env::var("OUT_DIR").expect("cargo sets OUT_DIR");
    std::fs::write(Path::new(&output_directory).join("samples.rs"), modules)
        .expect("write samples.rs");
}
