//! Operators on strings, and the counting of n-grams.

use std::sync::Arc;

use frit_ir::{Binary, CustomOp, DType, Dim, Result, Value, bail, ensure};
use rustc_hash::FxHashMap;

use super::categories::positions;
use super::{ON_HOST, one_list, vector};
use crate::onnx::context::Context;
use crate::onnx::ops::Operator;
use frit_nn::compose::Compose;
use frit_ops::lookup::Lookup;
use frit_ops::ngrams::NgramCounter;
use frit_ops::numerals::{FormatNumbers, ParseNumbers};
use frit_ops::regex::Regex;
use frit_ops::text::{Case, Concatenate, FullMatch, MurmurHash3, Normalize, Rank};
use frit_ops::tokenizer::{Tokenizer, Tokens};

pub(in crate::onnx::ops) const OPERATORS: &[Operator] = &[
    Operator::one("MurmurHash3", murmur_hash).domain("com.microsoft").note(ON_HOST),
    Operator::one("RegexFullMatch", regex_full_match).note(ON_HOST),
    Operator::one("StringConcat", concat).note(ON_HOST),
    Operator::one("StringNormalizer", normalizer)
        .note("runs on the host; every locale but `C` and `POSIX` has Unicode's cases"),
    Operator::many("StringSplit", split).note(ON_HOST),
    Operator::one("TfIdfVectorizer", tf_idf_vectorizer).note(ON_HOST),
    Operator::one("Tokenizer", tokenizer).domain("com.microsoft").note(ON_HOST),
];

fn strings(cx: &Context, index: usize) -> Result<Value> {
    let x = cx.input(index)?;
    ensure!(cx.graph.dtype(x) == DType::String, Invalid, "input {index} must hold strings");
    Ok(x)
}

fn lengths(cx: &Context, x: Value) -> Vec<Option<Dim>> {
    cx.graph.shape(x).iter().cloned().map(Some).collect()
}

/// Runs a kernel whose result has the shape of its inputs.
fn elementwise(cx: &mut Context, kernel: impl CustomOp, inputs: &[Value], dtype: DType) -> Result<Value> {
    Ok(cx.host(Arc::new(kernel), inputs, vec![(dtype, lengths(cx, inputs[0]))])?[0])
}

/// A cast that may be to or from strings.
pub(in crate::onnx::ops) fn cast_strings(cx: &mut Context, x: Value, to: DType) -> Result<Value> {
    match (cx.graph.dtype(x) == DType::String, to == DType::String) {
        (true, false) => elementwise(cx, ParseNumbers(to), &[x], to),
        (false, true) => elementwise(cx, FormatNumbers, &[x], to),
        _ => cx.graph.cast(x, to),
    }
}

/// Numbers that sort as the elements of `x` do.
pub(in crate::onnx::ops) fn sortable(cx: &mut Context, x: Value) -> Result<Value> {
    if cx.graph.dtype(x) == DType::String { elementwise(cx, Rank, &[x], DType::I64) } else { Ok(x) }
}

/// Equal strings have equal handles.
pub(in crate::onnx::ops) fn equal_strings(cx: &mut Context) -> Result<Value> {
    cx.graph.map(&[strings(cx, 0)?, strings(cx, 1)?], |e, args| {
        let (a, b) = (e.bitcast(args[0], DType::I32)?, e.bitcast(args[1], DType::I32)?);
        e.eq(a, b)
    })
}

fn concat(cx: &mut Context) -> Result<Value> {
    let (a, b, g) = (strings(cx, 0)?, strings(cx, 1)?, &mut cx.graph);
    let [first, second] = [a, b].map(|x| g.shape(x).to_vec());
    let shape = g.broadcast_shapes(&first, &second)?;
    let parts = [g.broadcast(a, &shape)?, g.broadcast(b, &shape)?];
    elementwise(cx, Concatenate, &parts, DType::String)
}

fn regex_full_match(cx: &mut Context) -> Result<Value> {
    elementwise(cx, FullMatch(Regex::new(cx.required("pattern")?)?), &[strings(cx, 0)?], DType::Bool)
}

fn murmur_hash(cx: &mut Context) -> Result<Value> {
    let (seed, is_unsigned) = (cx.attribute_or("seed", 0i64)? as u32, cx.attribute_or("positive", true)?);
    let hashes = elementwise(cx, MurmurHash3 { seed }, &[cx.input(0)?], DType::U32)?;
    cx.graph.cast(hashes, if is_unsigned { DType::U32 } else { DType::I32 })
}

fn normalizer(cx: &mut Context) -> Result<Value> {
    let cases = [("NONE", None), ("LOWER", Some(Case::Lower)), ("UPPER", Some(Case::Upper))];
    let (x, case) = (strings(cx, 0)?, cx.choice("case_change_action", &cases)?);
    let ignores_case = !cx.attribute_or("is_case_sensitive", false)?;
    let only_ascii = matches!(cx.attribute_or("locale", "")?, "C" | "POSIX");
    let stop_word = |word: &String| if ignores_case { Case::Lower.apply(word, only_ascii) } else { word.clone() };
    let stop_words = cx.attribute_or::<&[String]>("stopwords", &[])?.iter().map(stop_word).collect();
    let kernel = Normalize { stop_words, ignores_case, case, only_ascii };
    let (shape, row) = (cx.graph.shape(x).to_vec(), cx.graph.along(x, 0, 1)?);
    if kernel.stop_words.is_empty() {
        return elementwise(cx, kernel, &[row], DType::String).and_then(|y| cx.graph.reshape(y, &shape));
    }
    match &shape[..] {
        [_] => {}
        [rows, _] => drop(cx.graph.require_equal(rows, &Dim::ONE, "stop words can only be dropped from one row")?),
        _ => bail!(Invalid, "the input must have rank 1 or 2"),
    }
    let kept = cx.host(Arc::new(kernel), &[row], vec![(DType::String, vec![None])])?[0];
    cx.graph.raise_rank(kept, shape.len())
}

/// The padded tokens of the node's input, and their numbers.
fn tokenize(cx: &mut Context, tokenizer: Tokenizer) -> Result<Vec<Value>> {
    let x = strings(cx, 0)?;
    let outputs = vec![(DType::String, [lengths(cx, x), vec![None]].concat()), (DType::I64, lengths(cx, x))];
    cx.host(Arc::new(tokenizer), &[x], outputs)
}

fn split(cx: &mut Context) -> Result<Vec<Value>> {
    let most_splits = usize::try_from(cx.attribute_or("maxsplit", -1i64)?).unwrap_or(usize::MAX);
    let tokens = Tokens::Split { delimiter: cx.attribute_or("delimiter", "")?.to_owned(), most_splits };
    tokenize(cx, Tokenizer { tokens, padding: String::new(), is_marked: false })
}

fn tokenizer(cx: &mut Context) -> Result<Value> {
    let (separators, least) = (cx.attribute_or::<&[String]>("separators", &[])?, cx.required("mincharnum")?);
    let tokens = match (separators, cx.attribute_or("tokenexp", "")?) {
        ([], "") => bail!(Invalid, "it must have one of the attributes separators, tokenexp"),
        ([], ".") => Tokens::Characters,
        ([], pattern) => Tokens::Matches(Regex::new(pattern)?, least),
        ([only], _) if only.is_empty() => Tokens::Characters,
        _ => Tokens::Between(Regex::several(separators)?, least),
    };
    let (padding, is_marked) = (cx.required::<&str>("pad_value")?.to_owned(), cx.required("mark")?);
    Ok(tokenize(cx, Tokenizer { tokens, padding, is_marked })?[0])
}

fn ngram_counter(cx: &Context, pool: &[i64]) -> Result<NgramCounter> {
    let (starts, indices) = (cx.required::<Vec<usize>>("ngram_counts")?, cx.required::<Vec<usize>>("ngram_indexes")?);
    let wanted = cx.required::<usize>("min_gram_length")?..=cx.required("max_gram_length")?;
    let (width, skip) = (indices.iter().max().map_or(0, |last| last + 1), cx.required("max_skip_count")?);
    let mut counter = NgramCounter { columns: FxHashMap::default(), width, lengths: Vec::new(), skip };
    let mut indices = indices.into_iter();
    for (length, &start) in (1..).zip(&starts) {
        let part = pool.get(start..starts.get(length).copied().unwrap_or(pool.len()));
        let Some(part) = part.filter(|part| part.len() % length == 0 && part.len() / length <= indices.len()) else {
            bail!(Invalid, "the {length}-grams don't fit the pool or the indices");
        };
        let entries: Vec<_> = part.chunks(length).map(<[i64]>::to_vec).zip(&mut indices).collect();
        if wanted.contains(&length) && !entries.is_empty() {
            counter.columns.extend(entries);
            counter.lengths.push(length);
        }
    }
    Ok(counter)
}

fn tf_idf_vectorizer(cx: &mut Context) -> Result<Value> {
    let (x, pool) = (cx.input(0)?, one_list(cx, &["pool_int64s", "pool_strings"])?);
    let (is_counted, is_weighted) =
        cx.choice("mode", &[("TF", (true, false)), ("IDF", (false, true)), ("TFIDF", (true, true))])?;
    ensure!(matches!(cx.graph.rank(x), 1 | 2), Invalid, "the input must have rank 1 or 2");
    // A token goes by its position in the pool.
    let numbered_pool = Lookup::new(&pool, false)?.run(std::slice::from_ref(&pool), cx.limits())?;
    let counter = ngram_counter(cx, &numbered_pool[0].values()?)?;
    let tokens = cx.graph.raise_rank(x, 2).and_then(|tokens| positions(cx, tokens, &pool, false))?;
    let (rows, count) = (cx.graph.shape(tokens)[0].clone(), counter.width);
    let mut y = cx.host(Arc::new(counter), &[tokens], vec![(DType::F32, vec![Some(rows), Some(Dim::from(count))])])?[0];
    if !is_counted {
        y = cx.graph.with_number(Binary::Min, y, 1.0)?;
    }
    if let Some(weights) = cx.attribute::<&[f32]>("weights")?.filter(|weights| is_weighted && !weights.is_empty()) {
        // They are in the pool's order, and not in that of the columns.
        let (columns, mut by_column) =
            (cx.required::<Vec<usize>>("ngram_indexes")?, cx.limits().filled(0.0, count, "the weights")?);
        ensure!(
            weights.len() == columns.len(),
            Invalid,
            "there are {} n-grams, but {} weights",
            columns.len(),
            weights.len()
        );
        for (column, &weight) in columns.into_iter().zip(weights).filter(|&(column, _)| column < count) {
            by_column[column] = weight;
        }
        let weights = vector(cx, &by_column)?;
        y = cx.graph.binary(Binary::Mul, y, weights)?;
    }
    if cx.graph.rank(x) == 1 { cx.graph.squeeze(y, &[0]) } else { Ok(y) }
}
