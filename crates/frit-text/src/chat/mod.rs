//! Conversations, and the templates that turn them into prompts.

mod python_json;
mod template;

use frit::Result;
use serde::Deserialize;
use serde_json::{Map, Value, json};

pub(crate) use template::Template;

/// A conversation so far.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chat {
    messages: Vec<Value>,
    tools: Option<Vec<Value>>,
    variables: Option<Map<String, Value>>,
}

impl Chat {
    /// One with no message yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads `messages` and any `tools` from a JSON object, in the form of OpenAI's requests.
    ///
    /// Its `chat_template_kwargs` become variables of the template, such as `enable_thinking`. Other keys are left alone.
    ///
    /// # Errors
    /// When it is no such object, or a message holds anything but text.
    pub fn from_json(json: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Request {
            #[serde(default)]
            messages: Value,
            tools: Option<Vec<Value>>,
            chat_template_kwargs: Option<Map<String, Value>>,
        }
        let Request { messages, tools, chat_template_kwargs } =
            serde_json::from_str(json).map_err(|cause| error!(Input, "{cause}"))?;
        let Value::Array(messages) = messages else { bail!(Input, "messages must be a list") };
        let mut chat = Self { messages, tools, variables: chat_template_kwargs };
        for (position, message) in chat.messages.iter_mut().enumerate() {
            normalize(message).map_err(|error| error.context(format_args!("messages[{position}]")))?;
        }
        Ok(chat)
    }

    /// Adds a message. The usual roles are `system`, `user` and `assistant`.
    pub fn push(&mut self, role: &str, content: &str) {
        self.messages.push(json!({"role": role, "content": content}));
    }

    /// The same without its tools.
    #[must_use]
    pub fn without_tools(self) -> Self {
        Self { tools: None, ..self }
    }

    /// With `change` applied to every text in it, keys too.
    pub(crate) fn map_texts(&self, change: &dyn Fn(&str) -> String) -> Self {
        fn object(object: &Map<String, Value>, change: &dyn Fn(&str) -> String) -> Map<String, Value> {
            object.iter().map(|(key, item)| (change(key), value(item, change))).collect()
        }
        fn value(item: &Value, change: &dyn Fn(&str) -> String) -> Value {
            match item {
                Value::String(text) => change(text).into(),
                Value::Array(items) => items.iter().map(|item| value(item, change)).collect(),
                Value::Object(items) => object(items, change).into(),
                other => other.clone(),
            }
        }
        let list = |items: &Vec<Value>| items.iter().map(|item| value(item, change)).collect();
        let variables = self.variables.as_ref().map(|variables| object(variables, change));
        Self { messages: list(&self.messages), tools: self.tools.as_ref().map(list), variables }
    }
}

/// Gives a message the form that templates expect: one text, and arguments as objects.
fn normalize(message: &mut Value) -> Result<()> {
    ensure!(message["role"].is_string(), Input, "a message must be an object with a role");
    if message["role"] == "developer" {
        message["role"] = "system".into();
    }
    message["content"] = match message["content"].take() {
        Value::Null => "".into(),
        text @ Value::String(_) => text,
        Value::Array(parts) => {
            let text = |part: &Value| match part["text"].as_str() {
                Some(text) if part["type"] == "text" => Ok(text.to_owned()),
                _ => {
                    Err(error!(Unsupported, "a part of the type {} is no text, and Frit reads only text", part["type"]))
                }
            };
            parts.iter().map(text).collect::<Result<String>>()?.into()
        }
        _ => bail!(Input, "the content must be a text, or a list of parts"),
    };
    for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
        if let Some(arguments) = call.pointer_mut("/function/arguments")
            && let Some(text) = arguments.as_str()
        {
            let text = if text.trim().is_empty() { "{}" } else { text };
            *arguments = serde_json::from_str(text)
                .map_err(|cause| error!(Input, "a tool call's arguments are no JSON: {cause}"))?;
        }
    }
    // Templates ask whether a key is there, and clients send every key that they know.
    message
        .as_object_mut()
        .into_iter()
        .for_each(|keys| keys.retain(|_, value| !value.is_null() && *value != json!([])));
    Ok(())
}
