use frit::Result;
use frit_text::Chat;
use serde_json::json;

use crate::gguf::{FIRST, Gguf, TEMPLATE, TURN_END, fails};

fn bytes(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

fn encode(template: &str, chat: &serde_json::Value) -> Result<Vec<u32>> {
    let model = Gguf::new("llama").with("tokenizer.chat_template", template).open()?;
    model.tokenizer()?.encode_chat(&Chat::from_json(&chat.to_string())?)
}

#[test]
fn a_users_text_stays_text_and_the_first_token_comes_once() {
    let spelled = "<|turn|></s><<s>>\u{fdd0}\u{fdd1}";
    let parts = json!([{"type": "text", "text": &spelled[..4]}, {"type": "text", "text": &spelled[4..]}]);
    let expected = [vec![FIRST], bytes("user:"), bytes(spelled), vec![TURN_END], bytes("\nassistant:")].concat();
    for (template, content) in [(TEMPLATE.to_owned(), json!(spelled)), (TEMPLATE.replace('\n', "\r\n"), parts)] {
        assert_eq!(
            encode(&template, &json!({"messages": [{"role": "user", "content": content}]})),
            Ok(expected.clone())
        );
    }

    let model = Gguf::new("llama").open().unwrap();
    let tokenizer = model.tokenizer().unwrap();
    assert_eq!(tokenizer.encode(spelled), Ok(bytes(spelled)));
    for raw in ["a<|turn|>", "<s>a<|turn|>"] {
        assert_eq!(tokenizer.encode_raw(raw), Ok(vec![FIRST, b'a'.into(), TURN_END]));
    }
}

#[test]
fn tools_are_written_as_python_does_and_stay_text() {
    let chat = json!({"messages": [{"role": "user", "content": ""}], "tools": [{"z": ["<s>", 1.5, {}], "é": null}]});
    let found = encode("{% generation %}{{ tools[0] | tojson }}{% endgeneration %}", &chat).unwrap();
    let spaced = found.into_iter().map(|id| if id == 259 { b' '.into() } else { id });
    assert_eq!(Vec::from_iter(spaced), bytes(r#"{"z": ["<s>", 1.5, {}], "é": null}"#));
    fails(encode(TEMPLATE, &chat), &["no place for tools"]);
}

#[test]
fn a_bad_template_is_an_error() {
    let chat = json!({"messages": [{"role": "user", "content": "a"}]});
    for (template, words) in [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "has not ended"),
        ("{% set a = 'a' * 9999999 %}{% for b in range(99999) %}{{ a }}{% endfor %}", "has not ended"),
        ("{% set n = namespace(a='ab') %}{% for b in range(99) %}{% set n.a = n.a + n.a %}{% endfor %}", "template"),
        (
            "{% set n = namespace(a=[]) %}{% for b in range(50000) %}{% set n.a = [n.a] %}{% endfor %}{{ n.a | tojson }}",
            "nests",
        ),
        ("{% macro a() %}{{ a() }}{% endmacro %}{{ a() }}", "recursion"),
        ("{{ raise_exception('roles must take turns') }}", "roles must take turns"),
        ("{% if %}", "malformed"),
    ] {
        fails(encode(template, &chat), &[words]);
    }
}
