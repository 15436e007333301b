//! The `tojson` filter as transformers has it, which is Python's `json.dumps`. A model has learned its spacing.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};
use serde_json::Value as Json;

struct Style {
    is_ascii: bool,
    sorts_keys: bool,
    indent: Option<usize>,
    /// What comes between items, and after a key.
    separators: [String; 2],
}

const MOST_LEVELS: usize = 256;

fn nests_within(value: &Value, levels: usize) -> bool {
    let is_map = value.kind() == ValueKind::Map;
    let fits = |item: Value| {
        levels > 0
            && nests_within(&item, levels - 1)
            && (!is_map || value.get_item(&item).is_ok_and(|item| nests_within(&item, levels - 1)))
    };
    value.as_object().is_none() || value.try_iter().into_iter().flatten().all(fits)
}

pub(super) fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    if !nests_within(value, MOST_LEVELS) {
        return Err(Error::new(
            ErrorKind::InvalidOperation,
            format!("a value nests more than {MOST_LEVELS} levels deep"),
        ));
    }
    let indent = options.get::<Option<usize>>("indent")?.map(|indent| indent.min(64));
    let separators = options.get::<Option<Vec<String>>>("separators")?.and_then(|pair| pair.try_into().ok());
    let style = Style {
        is_ascii: options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false),
        sorts_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        indent,
        separators: separators.unwrap_or_else(|| [if indent.is_some() { "," } else { ", " }.into(), ": ".into()]),
    };
    options.assert_all_used()?;
    let json =
        serde_json::to_value(value).map_err(|cause| Error::new(ErrorKind::InvalidOperation, cause.to_string()))?;
    Ok(style.write(&json, 0))
}

impl Style {
    fn write(&self, json: &Json, depth: usize) -> String {
        let (brackets, items): (_, Vec<_>) = match json {
            Json::Array(items) => (['[', ']'], items.iter().map(|item| self.write(item, depth + 1)).collect()),
            Json::Object(items) => {
                let mut items: Vec<_> = items.iter().collect();
                if self.sorts_keys {
                    items.sort_by_key(|(key, _)| *key);
                }
                let pair = |(key, item): (&String, _)| {
                    self.write(&key.as_str().into(), 0) + &self.separators[1] + &self.write(item, depth + 1)
                };
                (['{', '}'], items.into_iter().map(pair).collect())
            }
            Json::String(_) if self.is_ascii => {
                let escape =
                    |unit: u16| if unit < 0x80 { char::from(unit as u8).to_string() } else { format!("\\u{unit:04x}") };
                return json.to_string().encode_utf16().map(escape).collect();
            }
            _ => return json.to_string(),
        };
        let line = |depth: usize| {
            self.indent
                .filter(|_| !items.is_empty())
                .map_or(String::new(), |indent| format!("\n{:1$}", "", indent * depth))
        };
        let inside = items.join(&(self.separators[0].clone() + &line(depth + 1)));
        format!("{}{}{inside}{}{}", brackets[0], line(depth + 1), line(depth), brackets[1])
    }
}
