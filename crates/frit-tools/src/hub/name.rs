//! What follows `hf:` in a model's name: `OWNER/REPO[@REVISION]`, and then `/FILE`, `:TYPE` or nothing.

use frit_ir::{Result, ensure};
use percent_encoding::percent_decode_str;

use super::is_word;

#[derive(Debug)]
pub(super) struct Name {
    pub repository: String,
    /// A branch, a tag or a commit.
    pub revision: String,
    pub file: Option<String>,
    pub gguf_type: Option<String>,
}

impl Name {
    /// A revision spells a slash `%2F`, except in the hub's own, such as `refs/pr/3`.
    pub fn parse(text: &str) -> Result<Self> {
        let (text, gguf_type) =
            text.rsplit_once(':').map_or((text, None), |(rest, kind)| (rest, Some(kind.to_owned())));
        let mut parts = text.split('/');
        let (owner, second) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
        let (repository, revision) = second.split_once('@').unwrap_or((second, "main"));
        let mut revision = percent_decode_str(revision).decode_utf8_lossy().into_owned();
        if revision == "refs" {
            parts.by_ref().take(2).for_each(|part| revision.extend(["/", part]));
        }
        let is_valid = is_word(owner) && is_word(repository) && revision.split('/').all(is_word);
        let file = Some(parts.collect::<Vec<_>>().join("/")).filter(|file| !file.is_empty());
        ensure!(
            is_valid && gguf_type.as_ref().is_none_or(|kind| is_word(kind) && file.is_none()),
            Invalid,
            "a model on the hub is named hf:OWNER/REPO[@REVISION][/FILE], or hf:OWNER/REPO[@REVISION]:TYPE"
        );
        Ok(Self { repository: format!("{owner}/{repository}"), revision, file, gguf_type })
    }

    /// Whether the revision is a commit, whose files never change.
    pub fn is_pinned(&self) -> bool {
        self.revision.len() == 40 && self.revision.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_part_into_repository_revision_and_file() {
        for (text, revision, file) in [
            ("a/b", "main", None),
            ("a/b/onnx/m@2.onnx", "main", Some("onnx/m@2.onnx")),
            ("a/b@v1.0/m.onnx", "v1.0", Some("m.onnx")),
            ("a/b@refs/pr/3/m.onnx", "refs/pr/3", Some("m.onnx")),
            ("a/b@team%2Ffix", "team/fix", None),
        ] {
            let name = Name::parse(text).unwrap();
            assert_eq!((&name.repository[..], &name.revision[..], name.file.as_deref()), ("a/b", revision, file));
        }
        for text in ["a", "a/", "a/b@", "a/b@..", "a/b@..%2Fx", "../b", "a/b:", "a/b/c:Q8_0"] {
            assert!(Name::parse(text).is_err(), "{text}");
        }
    }
}
