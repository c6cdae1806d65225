//! The code samples of the README and the manual.

use std::fs;
use std::path::Path;

/// The text of each block in `language`, with the path of its page from the project's root.
pub fn list_samples(language: &str) -> Vec<(String, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let docs = fs::read_dir(root.join("docs")).expect("list the manual");
    let docs =
        docs.map(|page| format!("docs/{}", page.expect("list a page").file_name().display()));
    let mut pages: Vec<_> = docs.filter(|page| page.ends_with(".md")).collect();
    pages.extend(["README.md", "examples/shop/README.md"].map(String::from));
    pages.sort();

    let mut samples = Vec::new();
    for page in pages {
        let text = fs::read_to_string(root.join(&page)).expect("read a page");
        for rest in text.split(&format!("\n```{language}\n")).skip(1) {
            let (code, _) = rest.split_once("```").expect("the code block is closed");
            samples.push((page.clone(), code.into()));
        }
    }
    assert!(!samples.is_empty(), "no sample is in {language}");
    samples
}
