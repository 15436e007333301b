//! The notations that models write calls in. Each reader moves `rest` past what it has read.

use serde_json::{Map, Value};

use super::{Call, Tools};

const MOST_DEPTH: usize = 64;

/// What Gemma puts around a text, in which nothing is escaped.
const GEMMA_QUOTE: &str = "<|\"|>";

/// The calls at the start of `rest`, in whichever notation they are.
pub fn read(rest: &mut &str, tools: &Tools) -> Option<Vec<Call>> {
    if skip(rest, "<function=") {
        return tagged(rest, tools).map(|call| vec![call]);
    }
    if skip(rest, "[") {
        return list(rest, "]", one);
    }
    one(rest).map(|call| vec![call])
}

fn skip(rest: &mut &str, expected: &str) -> bool {
    rest.trim_start().strip_prefix(expected).map(|after| *rest = after).is_some()
}

fn until<'a>(rest: &mut &'a str, end: &str) -> Option<&'a str> {
    let before;
    (before, *rest) = rest.split_once(end)?;
    Some(before)
}

fn word<'a>(rest: &mut &'a str) -> Option<&'a str> {
    let (text, found) = (rest.trim_start(), |c: char| !c.is_alphanumeric() && !"_-.+$".contains(c));
    let word;
    (word, *rest) = text.split_at(text.find(found).unwrap_or(text.len()));
    Some(word).filter(|word| !word.is_empty())
}

fn list<T>(rest: &mut &str, end: &str, mut item: impl FnMut(&mut &str) -> Option<T>) -> Option<Vec<T>> {
    let mut items = Vec::new();
    while !skip(rest, end) {
        items.push(item(rest)?);
        skip(rest, ",");
    }
    Some(items)
}

/// A JSON object with a name, or a name and then `(a=1)` as in LFM2, `{a:1}` as in Gemma or `[ARGS]{"a": 1}` as in Mistral.
fn one(rest: &mut &str) -> Option<Call> {
    if skip(rest, "{") {
        let mut call = entries(rest, [":", "}"], 0)?;
        let arguments = match call.remove("arguments").or_else(|| call.remove("parameters"))? {
            Value::Object(arguments) => arguments,
            other => serde_json::from_str(other.as_str()?).ok()?,
        };
        return Some(Call::new(call.get("name")?.as_str()?, arguments));
    }
    skip(rest, "call:");
    let name = word(rest)?;
    if rest.starts_with('[') {
        until(rest, "[ARGS]")?;
    }
    let marks = if skip(rest, "(") { ["=", ")"] } else { skip(rest, "{").then_some([":", "}"])? };
    Some(Call::new(name, entries(rest, marks, 0)?))
}

/// Qwen3.5's tags. They don't quote texts, so only the tool's schema tells `7` from `"7"`.
fn tagged(rest: &mut &str, tools: &Tools) -> Option<Call> {
    let (name, mut arguments) = (until(rest, ">")?, Map::new());
    while skip(rest, "<parameter=") {
        let (key, text) = (until(rest, ">")?, until(rest, "</parameter>")?);
        let text = text.strip_prefix('\n').unwrap_or(text);
        let (text, schema) = (text.strip_suffix('\n').unwrap_or(text), &tools.parameters(name)?["properties"][key]);
        let mut after = text;
        let parsed = value(&mut after, 0).filter(|_| after.trim().is_empty());
        let mut types =
            [schema].into_iter().chain(schema["anyOf"].as_array().into_iter().flatten()).map(|one| &one["type"]);
        let is_text =
            types.any(|kind| kind == "string" || kind.as_array().is_some_and(|kinds| kinds.contains(&"string".into())));
        let parsed = parsed.filter(|parsed| !is_text || parsed.is_null() && schema["type"] != "string");
        arguments.insert(key.into(), parsed.unwrap_or_else(|| text.into()));
    }
    skip(rest, "</function>").then(|| Call::new(name, arguments))
}

fn entries(rest: &mut &str, [separator, end]: [&str; 2], depth: usize) -> Option<Map<String, Value>> {
    let entry = |rest: &mut &str| {
        let key = quoted(rest).or_else(|| word(rest).map(String::from))?;
        skip(rest, separator).then_some(())?;
        Some((key, value(rest, depth + 1)?))
    };
    list(rest, end, entry).map(Map::from_iter)
}

/// A value as JSON, Python or Gemma writes it.
fn value(rest: &mut &str, depth: usize) -> Option<Value> {
    if depth > MOST_DEPTH {
        None
    } else if skip(rest, "{") {
        entries(rest, [":", "}"], depth).map(Value::from)
    } else if skip(rest, "[") {
        list(rest, "]", |rest| value(rest, depth + 1)).map(Value::from)
    } else if let Some(text) = quoted(rest) {
        Some(text.into())
    } else {
        serde_json::from_str(&word(rest)?.to_lowercase().replace("none", "null")).ok()
    }
}

fn quoted(rest: &mut &str) -> Option<String> {
    if skip(rest, GEMMA_QUOTE) {
        return until(rest, GEMMA_QUOTE).map(String::from);
    }
    let mut characters = rest.trim_start().chars();
    let (quote, mut json) = (characters.next().filter(|first| matches!(first, '"' | '\''))?, String::from('"'));
    loop {
        match characters.next()? {
            last if last == quote => break,
            '\\' => match characters.next()? {
                '\'' => json.push('\''),
                escaped => json.extend(['\\', escaped]),
            },
            plain @ ('"' | '\0'..' ') => json += &format!("\\u{:04x}", u32::from(plain)),
            plain => json.push(plain),
        }
    }
    let text = serde_json::from_str(&(json + "\"")).ok()?;
    *rest = characters.as_str();
    Some(text)
}
