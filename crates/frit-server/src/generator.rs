//! The thread that steps a language model's engine.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;
use std::time::Instant;

use frit::Result;
use frit_text::{Engine, GenerateOptions, LanguageModel, Request, Ticket, Token};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::failure::{Answer, Failure};
use crate::metrics::ModelMetrics;

/// The room that the cache starts with, so that it keeps the prefixes of recent chats.
const CACHED_TOKENS: usize = 8192;

/// Which of a request's texts, and its next tokens.
pub type Delivery = (usize, Answer<Vec<Token>>);

/// Who waits for a text.
struct Listener {
    choice: usize,
    /// The channel is bounded by the tokens that a text can have.
    sender: UnboundedSender<Delivery>,
    /// Unless it streams, tokens wait here for the last. Waking its connection would take a core from the model.
    held: Option<Vec<Token>>,
    /// Until its first token.
    waits_since: Option<Instant>,
}

#[derive(Clone)]
pub struct Generator {
    pub model: LanguageModel,
    jobs: mpsc::Sender<(Request, Listener)>,
}

/// An engine that has run once, so that no request waits for its kernels.
fn warm_engine(model: &LanguageModel) -> Result<Engine> {
    let (mut engine, mut options) = (model.engine(), GenerateOptions::default());
    (options.max_tokens, options.ignores_end) = (Some(3), true);
    engine.reserve(CACHED_TOKENS);
    engine.generate(&[0], &options)?.try_for_each(|token| token.map(drop))?;
    Ok(engine)
}

impl Generator {
    pub fn start(model: LanguageModel, metrics: &ModelMetrics) -> Result<Self> {
        model.tokenizer()?;
        let ((sender, jobs), mut engine, metrics, own) =
            (mpsc::channel(), warm_engine(&model)?, metrics.clone(), model.clone());
        crate::spawn("generator", move || {
            while catch_unwind(AssertUnwindSafe(|| work(&mut engine, &jobs, &metrics))).is_err() {
                engine = own.engine();
            }
        })?;
        Ok(Self { model, jobs: sender })
    }

    /// Dropping the receiver cancels the texts.
    pub fn submit(&self, requests: Vec<Request>, streams: bool) -> Answer<UnboundedReceiver<Delivery>> {
        let (sender, receiver) = unbounded_channel();
        for (choice, request) in requests.into_iter().enumerate() {
            let listener = Listener {
                choice,
                sender: sender.clone(),
                held: (!streams).then(Vec::new),
                waits_since: Some(Instant::now()),
            };
            self.jobs.send((request, listener)).map_err(|_| Failure::lost())?;
        }
        Ok(receiver)
    }
}

fn work(engine: &mut Engine, jobs: &mpsc::Receiver<(Request, Listener)>, metrics: &ModelMetrics) {
    let mut listeners = BTreeMap::<Ticket, Listener>::new();
    while let Ok(first) = if engine.is_idle() { jobs.recv().map(Some) } else { Ok(None) } {
        for (request, listener) in first.into_iter().chain(jobs.try_iter()) {
            listeners.extend(engine.submit(request).map(|ticket| (ticket, listener)));
        }
        listeners
            .extract_if(.., |_, listener| listener.sender.is_closed())
            .for_each(|(ticket, _)| engine.cancel(ticket));
        let tokens = metrics.run_time.observe_closure_duration(|| engine.step());
        if !tokens.is_empty() {
            metrics.batch_size.observe(tokens.len() as f64);
        }
        for (ticket, token) in tokens {
            if listeners.get_mut(&ticket).is_some_and(|listener| listener.take(token, metrics)) {
                listeners.remove(&ticket);
            }
        }
    }
}

impl Listener {
    /// Gives whether the text is over.
    fn take(&mut self, token: Result<Token>, metrics: &ModelMetrics) -> bool {
        let is_over = !token.as_ref().is_ok_and(|token| token.finish.is_none());
        if let Ok(token) = &token {
            metrics.generated_tokens.inc();
            if let Some(start) = self.waits_since.take() {
                metrics.first_token.observe(start.elapsed().as_secs_f64());
                metrics.cached_tokens.inc_by(token.cached_tokens as u64);
            }
        }
        match (token, &mut self.held) {
            (Ok(token), Some(held)) if !is_over => held.push(token),
            (token, held) => {
                let tokens = token.map(|token| held.take().into_iter().flatten().chain([token]).collect());
                // If its client has left, the next step notices.
                let _ = self.sender.send((self.choice, tokens.map_err(Failure::from)));
            }
        }
        is_over
    }
}
