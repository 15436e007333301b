//! A `#[test]` attribute for a suite with a runner of its own. Rust's runner can't report a test as ignored once it has
//! started, which is when a GPU test finds that it has no device.

use proc_macro::{TokenStream, TokenTree};

/// Registers a function with `inventory`, as a `crate::Test { path, run }`.
#[proc_macro_attribute]
pub fn test(_: TokenStream, mut function: TokenStream) -> TokenStream {
    let is_keyword = |token: &TokenTree| matches!(token, TokenTree::Ident(word) if word.to_string() == "fn");
    let entry = match function.clone().into_iter().skip_while(|token| !is_keyword(token)).nth(1) {
        Some(name) => {
            format!(r#"inventory::submit!(crate::Test {{ path: concat!(module_path!(), "::{name}"), run: {name} }});"#)
        }
        None => r#"compile_error!("a test is a function");"#.to_owned(),
    };
    function.extend(entry.parse::<TokenStream>());
    function
}
