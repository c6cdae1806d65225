//! The Redis ACL user of the manual, parsed from the manual so that the two cannot diverge.

const PAGE: &str = include_str!("../../../docs/store-redis.md");

/// The login of [`minimal_acl`]'s user, as a URL has it.
pub(crate) const LOGIN: &str = "hallpass:PASSWORD";

/// The arguments of `ACL SETUSER` in the manual: the user name, and then its rules.
pub fn minimal_acl() -> Vec<&'static str> {
    let (_, rest) = (PAGE.split_once("```text\nACL SETUSER ")).expect("the page has an ACL block");
    let (arguments, _) = rest.split_once("```").expect("the code block is closed");
    arguments.split_whitespace().collect()
}
