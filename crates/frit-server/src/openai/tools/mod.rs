//! Tool calls: which a request allows, and finding them in a model's text.

mod notations;

use serde_json::{Map, Value, json};

use crate::failure::{Answer, Failure, require};

/// What a family of models puts before a call, and after it.
const MARKERS: [(&str, &str); 6] = [
    ("<tool_call>", "</tool_call>"),
    ("<|tool_call>", "<tool_call|>"),
    ("<|tool_call|>", "<|/tool_call|>"),
    ("<|tool_call_start|>", "<|tool_call_end|>"),
    ("[TOOL_CALLS]", ""),
    ("<|python_tag|>", ""),
];

#[derive(Debug, PartialEq)]
pub struct Call {
    pub name: String,
    pub arguments: Value,
}

/// The tools that an answer may call.
pub struct Tools {
    /// The name of each, and the schema of its arguments.
    functions: Vec<(String, Value)>,
    must_call: bool,
    allows_several: bool,
}

impl Tools {
    /// From a request's `tools` and `tool_choice`, unless no call is allowed.
    pub fn new(tools: Vec<Value>, choice: Option<&Value>, allows_several: bool) -> Answer<Option<Self>> {
        let function = |tool: &Value| {
            let (name, parameters) = (
                tool["function"]["name"].as_str(),
                tool["function"].get("parameters").filter(|schema| schema.is_object()),
            );
            let name = name.ok_or_else(|| Failure::bad("each tool must be a function with a name"))?;
            Ok((
                name.to_owned(),
                parameters.cloned().unwrap_or_else(|| json!({"type": "object", "additionalProperties": false})),
            ))
        };
        let mut functions = tools.iter().map(function).collect::<Answer<Vec<_>>>()?;
        let must_call = match choice.map(|choice| (choice.as_str(), choice["function"]["name"].as_str())) {
            Some((Some("none"), _)) => return Ok(None),
            None | Some((Some("auto"), _)) => false,
            Some((Some("required"), _)) => true,
            Some((None, Some(name))) => {
                functions.retain(|function| function.0 == name);
                true
            }
            _ => return Err(Failure::bad("tool_choice must be \"none\", \"auto\", \"required\" or a function")),
        };
        require(!must_call || !functions.is_empty(), "tool_choice asks for a tool that is not among tools")?;
        Ok((!functions.is_empty()).then_some(Self { functions, must_call, allows_several }))
    }

    /// If the answer must be a call, the JSON schema that makes it one.
    pub fn schema(&self) -> Option<String> {
        let calls = self.functions.iter().enumerate().map(|(at, (name, parameters))| {
            let mut parameters = parameters.clone();
            parameters["type"] = "object".into();
            // A model that may add keys of its own never stops.
            if ["additionalProperties", "$ref", "allOf", "anyOf", "oneOf"].iter().all(|key| parameters.get(key).is_none()) {
                parameters["additionalProperties"] = false.into();
            }
            // References inside the parameters count from their own root.
            let moved = parameters.to_string().replace("\"$ref\":\"#", &format!("\"$ref\":\"#/anyOf/{at}/properties/arguments"));
            let properties = format!(r#"{{"name":{},"arguments":{moved}}}"#, json!({"const": name}));
            format!(r#"{{"type":"object","properties":{properties},"required":["name","arguments"],"additionalProperties":false}}"#)
        });
        self.must_call.then(|| format!(r#"{{"anyOf":[{}]}}"#, Vec::from_iter(calls).join(",")))
    }

    /// Where the calls in `text` would start. Llama's have no marker, and are then the whole answer.
    fn start_of_calls(text: &str, is_whole: bool) -> Option<usize> {
        let is_bare = is_whole && text.trim_start().starts_with(['{', '[']);
        MARKERS.iter().filter_map(|(opening, _)| text.find(opening)).chain(is_bare.then_some(0)).min()
    }

    /// How many bytes of an unfinished `text` are surely no call. It `is_whole` if nothing came before it.
    pub fn certain_text(&self, text: &str, is_whole: bool) -> usize {
        let may_open = |&at: &usize| MARKERS.iter().any(|(opening, _)| opening.starts_with(&text[at..]));
        let end = Self::start_of_calls(text, is_whole).or_else(|| text.char_indices().map(|(at, _)| at).find(may_open));
        text[..end.unwrap_or(text.len())].trim_end().len()
    }

    /// A finished `text` as its words and its calls. Unless all of those are well formed and allowed, it is only words.
    pub fn split(&self, text: &str, is_whole: bool) -> (String, Vec<Call>) {
        let split = |start: usize| {
            let (mut rest, mut calls, mut words) = (&text[start..], Vec::new(), text[..start].trim_end().to_owned());
            loop {
                let marker = MARKERS.iter().find(|(opening, _)| rest.starts_with(opening));
                let (opening, closing) = marker.copied().unwrap_or_default();
                rest = &rest[opening.len()..];
                calls.extend(notations::read(&mut rest, self)?);
                rest = rest.trim_start().strip_prefix(closing).unwrap_or(rest).trim_start_matches([' ', '\n', ';']);
                let next = Self::start_of_calls(rest, marker.is_none()).unwrap_or(rest.len());
                words += rest[..next].trim_end();
                rest = &rest[next..];
                if rest.is_empty() {
                    calls.truncate(if self.allows_several { calls.len() } else { 1 });
                    return (!calls.is_empty() && calls.iter().all(|call| self.parameters(&call.name).is_some()))
                        .then_some((words, calls));
                }
            }
        };
        Self::start_of_calls(text, is_whole).and_then(split).unwrap_or_else(|| (text.to_owned(), Vec::new()))
    }

    fn parameters(&self, name: &str) -> Option<&Value> {
        self.functions.iter().find(|function| function.0 == name).map(|function| &function.1)
    }
}

impl Call {
    fn new(name: &str, arguments: Map<String, Value>) -> Self {
        Self { name: name.trim().to_owned(), arguments: arguments.into() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tools() -> Tools {
        let parameters = json!({"properties": {"city": {"type": "string"}, "days": {"type": "array"}}});
        Tools::new(vec![json!({"function": {"name": "get_weather", "parameters": parameters}})], None, true)
            .unwrap()
            .unwrap()
    }

    /// As a stream gives it, a character at a time.
    fn streamed(text: &str) -> (String, Vec<Call>) {
        let (tools, mut held, mut sent) = (tools(), String::new(), String::new());
        for character in text.chars() {
            held.push(character);
            sent.extend(held.drain(..tools.certain_text(&held, sent.is_empty())));
        }
        let (rest, calls) = tools.split(&held, sent.is_empty());
        (sent + &rest, calls)
    }

    #[test]
    fn each_familys_calls_are_found() {
        let arguments = r#"{"city": "7", "days": [1, true, null]}"#;
        let object = format!(r#"{{"name": "get_weather", "arguments": {arguments}}}"#);
        let tags = "<function=get_weather>\n<parameter=city>\n7\n</parameter>\n<parameter=days>\n[1, true, null]\n</parameter>\n</function>";
        for (text, words, count) in [
            (
                format!("Let me see.\n<tool_call>\n{object}\n</tool_call>\n<tool_call>\n{object}\n</tool_call>"),
                "Let me see.",
                2,
            ),
            (format!("<tool_call>\n{tags}\n</tool_call>"), "", 1),
            (object.replace("arguments", "parameters"), "", 1),
            (format!("<|python_tag|>{object}"), "", 1),
            (format!("<|tool_call|>[{object}, {object}]"), "", 2),
            (format!("[TOOL_CALLS][{object}]"), "", 1),
            (
                format!("[TOOL_CALLS]get_weather[ARGS]{arguments}[TOOL_CALLS]get_weather[CALL_ID]abc[ARGS]{arguments}"),
                "",
                2,
            ),
            (
                "<|tool_call_start|>[get_weather(city='7', days=[1, True, None])]<|tool_call_end|>Wait.".into(),
                "Wait.",
                1,
            ),
            (r#"<|tool_call>call:get_weather{city:<|"|>7<|"|>,days:[1,true,null]}<tool_call|>"#.into(), "", 1),
        ] {
            let call = |_| Call { name: "get_weather".into(), arguments: serde_json::from_str(arguments).unwrap() };
            let expected = (words.to_owned(), (0..count).map(call).collect());
            assert_eq!(tools().split(&text, true), expected, "{text}");
            assert_eq!(streamed(&text), expected, "{text}");
        }
    }

    #[test]
    fn what_is_no_call_stays_text() {
        let deep = format!("<|tool_call_start|>[get_weather(a={}", "[".repeat(100_000));
        for text in
            ["a <tool b \n", r#"{"name": "other", "arguments": {}}"#, "<tool_call>{\"name\": ", "[1] is a note", "[]"]
        {
            assert_eq!(streamed(text), (text.to_owned(), Vec::new()));
        }
        assert_eq!(tools().split(&deep, true).1, []);
    }
}
