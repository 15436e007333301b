use std::collections::BTreeMap;

use frit_text::{Engine, Finish, GenerateOptions, LoadOptions, Token};

use crate::gguf::{END, Gguf, TURN_END, fails, open};

fn options(tokens: usize, change: impl Fn(&mut GenerateOptions)) -> GenerateOptions {
    let mut options = GenerateOptions::default();
    (options.max_tokens, options.ignores_end) = (Some(tokens), true);
    change(&mut options);
    options
}

fn prompt(seed: usize, length: usize) -> Vec<u32> {
    (0..length).map(|at| ((at * at + 31 * seed * at + seed) % 251) as u32).collect()
}

fn generate(engine: &mut Engine, prompt: &[u32], options: &GenerateOptions) -> Vec<Token> {
    engine.generate(prompt, options).unwrap().map(Result::unwrap).collect()
}

fn ids(tokens: &[Token]) -> Vec<u32> {
    tokens.iter().map(|token| token.id).collect()
}

#[test]
fn a_text_does_not_depend_on_what_else_is_running() {
    for architecture in ["llama", "lfm2"] {
        let model = Gguf::new(architecture).open().unwrap();
        let job = |at: usize| {
            let sampling = |options: &mut GenerateOptions| {
                (options.temperature, options.seed) = ([0.0, 1.5, 0.7][at % 3], Some(at as u64));
                (options.top_k, options.log_probabilities) = ([0, 20][at % 2], (at % 4 == 3).then_some(0));
            };
            (prompt(at / 2, [1, 700, 33, 64, 5, 150, 140, 2][at]), options(10 + 9 * at, sampling))
        };
        let alone: Vec<_> =
            (0..8).map(job).map(|(prompt, options)| ids(&generate(&mut model.engine(), &prompt, &options))).collect();

        // One more joins with each step, and one leaves early.
        let (mut engine, mut texts, mut waiting) = (model.engine(), BTreeMap::new(), (0..8).map(job));
        let leaver = engine.submit(model.request(&prompt(9, 90), &options(500, |_| ())).unwrap()).unwrap();
        for step in 0.. {
            texts.extend(waiting.next().map(|(prompt, options)| {
                (engine.submit(model.request(&prompt, &options).unwrap()).unwrap(), Vec::new())
            }));
            if step == 5 {
                engine.cancel(leaver);
            } else if engine.is_idle() {
                break;
            }
            for (ticket, token) in engine.step() {
                texts.entry(ticket).and_modify(|text| text.push(token.unwrap().id));
            }
        }
        assert_eq!(Vec::from_iter(texts.into_values()), alone, "{architecture}");
    }
}

#[test]
fn the_next_turn_reuses_the_last() {
    for (architecture, cached) in [("llama", 96), ("lfm2", 109)] {
        let (model, options) = (Gguf::new(architecture).open().unwrap(), options(10, |_| ()));
        let mut engine = model.engine();
        let next = [prompt(1, 100), ids(&generate(&mut engine, &prompt(1, 100), &options)), prompt(2, 7)].concat();
        let reusing = generate(&mut engine, &next, &options);
        assert_eq!(reusing[0].cached_tokens, cached);
        assert_eq!(ids(&reusing), ids(&generate(&mut model.engine(), &next, &options)));
    }
}

#[test]
fn a_long_prompt_does_not_hold_up_a_running_text() {
    let model = Gguf::new("llama").open().unwrap();
    let mut engine = model.engine();
    let [running, long] = [1, 1100]
        .map(|length| engine.submit(model.request(&prompt(0, length), &options(50, |_| ())).unwrap()).unwrap());
    let steps = std::iter::repeat_with(|| Vec::from_iter(engine.step().into_iter().map(|(ticket, _)| ticket)));
    let before: Vec<_> = steps.take_while(|tickets| !tickets.contains(&long)).collect();
    // The prompt goes in chunks of 64 tokens, and the other text gets a token with each.
    assert_eq!(before, [[running]; 1100 / 64]);
}

#[test]
fn candidates_from_the_device_give_the_text_of_whole_rows() {
    let mut engine = Gguf::new("llama").open().unwrap().engine();
    for (top_k, top_p, penalty) in [(0, 1.0, 1.0), (0, 0.9, 1.0), (40, 0.95, 1.3), (1, 1.0, 3.0)] {
        let [quick, whole] = [None, Some(1)].map(|scored| {
            let sampling = |options: &mut GenerateOptions| {
                (options.temperature, options.top_k, options.top_p) = (0.8, top_k, top_p);
                (options.repetition_penalty, options.seed, options.log_probabilities) = (penalty, Some(7), scored);
            };
            ids(&generate(&mut engine, &prompt(3, 20), &options(100, sampling)))
        });
        assert_eq!(quick, whole);
    }
}

#[test]
fn a_text_ends_at_an_end_token_a_stop_text_or_the_context() {
    let mut load = LoadOptions::default();
    load.context = Some(40);
    let mut engine = open(&Gguf::new("llama").bytes(), &load).unwrap().engine();
    let mut ending = |favorite: u32, stop: &[&str]| {
        let mut options = GenerateOptions::default();
        (options.logit_bias, options.stop) = (vec![(favorite, 100.0)], stop.iter().map(|&text| text.into()).collect());
        let tokens = generate(&mut engine, &prompt(0, 35), &options);
        (
            String::from_iter(tokens.iter().map(|token| token.text.as_str())),
            tokens.len(),
            tokens.last().unwrap().finish.unwrap(),
        )
    };
    assert_eq!(ending(END, &[]), (String::new(), 1, Finish::Stop));
    assert_eq!(ending(TURN_END, &[]), (String::new(), 1, Finish::Stop));
    assert_eq!(ending(b'a'.into(), &["b", "aaa"]), (String::new(), 3, Finish::Stop));
    assert_eq!(ending(b'a'.into(), &["ab"]), ("aaaaa".into(), 5, Finish::Length));
    fails(engine.generate(&prompt(0, 41), &GenerateOptions::default()), &["41 tokens", "room for 40"]);
    fails(engine.generate(&[260], &GenerateOptions::default()), &["token 260"]);
    fails(engine.generate(&[1], &options(1, |options| options.top_p = f32::NAN)), &["top_p"]);
}

#[test]
fn a_text_follows_its_schema() {
    let mut engine = Gguf::new("llama").open().unwrap().engine();
    let schema = r#"{"type": "object", "properties": {"z": {"enum": ["é", 3]}, "a": {"type": "boolean"}}, "required": ["z", "a"], "additionalProperties": false}"#;
    for seed in 0..5 {
        let sampling = |options: &mut GenerateOptions| {
            (options.temperature, options.seed, options.json_schema) = (2.0, Some(seed), Some(schema.into()))
        };
        let tokens = generate(&mut engine, &[1], &options(100, sampling));
        let found: serde_json::Value =
            serde_json::from_str(&String::from_iter(tokens.iter().map(|token| token.text.as_str()))).unwrap();
        assert!((found["z"] == "é" || found["z"] == 3) && found["a"].is_boolean(), "{found}");
        assert_eq!(tokens.last().unwrap().finish, Some(Finish::Stop));
    }
    fails(
        engine.generate(&[1], &options(1, |options| options.json_schema = Some(r#"{"type": "pear"}"#.into()))),
        &["schema", "pear"],
    );
}

#[test]
fn a_long_chain_of_references_is_followed_or_refused() {
    let mut engine = Gguf::new("llama").open().unwrap().engine();
    let chain = |links: usize| {
        let link = |at: usize| format!(r##""d{at}": {{"$ref": "#/$defs/d{}"}},"##, at + 1);
        let definitions = String::from_iter((0..links).map(link));
        let schema =
            format!(r##"{{"$defs": {{{definitions} "d{links}": {{"type": "null"}}}}, "$ref": "#/$defs/d0"}}"##);
        options(9, |options| options.json_schema = Some(schema.clone()))
    };
    let tokens = generate(&mut engine, &[1], &chain(9_990));
    assert_eq!(String::from_iter(tokens.iter().map(|token| token.text.as_str())), "null");
    fails(engine.generate(&[1], &chain(20_000)), &["40004 keys", "20000"]);
}

#[test]
fn a_huge_prompt_is_refused_before_it_is_tokenized() {
    let model = Gguf::new("llama").open().unwrap();
    let prompt = "the cat sat. ".repeat(2_400_000);
    fails(model.tokenizer().unwrap().encode_raw(&prompt), &["more than", &format!("room for {}", model.context())]);
}

#[test]
fn weights_that_are_quantized_while_loading_stay_close() {
    let scores = |quantization: Option<&str>| {
        let mut load = LoadOptions::default();
        load.quantization = quantization.map(|name| name.parse().unwrap());
        let mut engine = open(&Gguf::new("llama").bytes(), &load).unwrap().engine();
        BTreeMap::from_iter(
            generate(&mut engine, &[5, 6], &options(1, |options| options.log_probabilities = Some(260)))
                .swap_remove(0)
                .likeliest,
        )
    };
    let error =
        |name| scores(Some(name)).values().zip(scores(None).values()).map(|(a, b)| (a - b).abs()).sum::<f32>() / 260.0;
    let [fine, coarse] = ["Q8_0", "q4_k_m"].map(error);
    assert!(0.0 < fine && fine < 0.05 && 2.0 * fine < coarse && coarse < 0.4, "{fine} {coarse}");
}
