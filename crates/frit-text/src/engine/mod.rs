//! Continuous batching (Yu et al., "Orca", 2022): requests join and leave between any two steps.

mod cache;
mod grammar;
mod request;
mod runner;
mod sampler;
mod text;

use std::fmt;

use frit::decoder::PAGE;
use frit::{Device, Result};

use crate::{GenerateOptions, LanguageModel};
use cache::{Cache, Held};
pub(crate) use grammar::Grammars;
pub use request::{Finish, Request, Token};
use runner::Runner;

/// The most requests in a step. Later ones wait.
const MOST_RUNNING: usize = 64;

/// Running requests may fill the whole context together, or this many bytes of cache if that is more.
const CACHE_BYTES: usize = 2 << 30;

/// Stands for a request in an [`Engine`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(u64);

/// Generates texts with one model, and has the KV cache for them.
///
/// [`Engine::generate`] makes one text at a time. To make several at once, [`submit`](Engine::submit) them and call
/// [`step`](Engine::step) until it [is idle](Engine::is_idle). A prompt that starts like an earlier one reuses its work.
pub struct Engine {
    model: LanguageModel,
    runner: Runner,
    cache: Cache,
    /// The oldest first.
    requests: Vec<(Ticket, Request)>,
    tickets: u64,
}

fn new_cache(model: &LanguageModel) -> Cache {
    let layout = model.layout();
    let paged = layout.states.iter().filter(|state| state.is_paged);
    let page_bytes: usize = paged.map(|state| state.dtype.size() * state.shape.iter().product::<usize>()).sum();
    let affordable = (CACHE_BYTES / page_bytes.max(1) * PAGE).min(MOST_RUNNING * model.context());
    Cache::new(affordable.max(model.context()), layout.taps.is_some())
}

impl Engine {
    pub(crate) fn new(model: &LanguageModel) -> Self {
        Self {
            model: model.clone(),
            runner: Runner::new(model),
            cache: new_cache(model),
            requests: Vec::new(),
            tickets: 0,
        }
    }

    /// The tokens that follow `prompt`, one by one. Dropping the iterator cancels the rest.
    ///
    /// # Errors
    /// As [`LanguageModel::request`], and when the engine is not idle.
    pub fn generate(&mut self, prompt: &[u32], options: &GenerateOptions) -> Result<Tokens<'_>> {
        ensure!(self.is_idle(), Input, "the engine has other requests: submit this one too");
        let ticket = self.submit(self.model.request(prompt, options)?)?;
        Ok(Tokens { engine: self, ticket })
    }

    /// Has later steps work on a request.
    ///
    /// # Errors
    /// When it is for another model.
    pub fn submit(&mut self, request: Request) -> Result<Ticket> {
        ensure!(request.model.is(&self.model), Input, "the request is for another model");
        self.tickets += 1;
        self.requests.push((Ticket(self.tickets), request));
        Ok(Ticket(self.tickets))
    }

    /// Drops a request, unless it has finished.
    pub fn cancel(&mut self, ticket: Ticket) {
        if let Some(position) = self.requests.iter().position(|entry| entry.0 == ticket) {
            let (_, request) = self.requests.remove(position);
            self.cache.retire(request.held, &request.tokens);
        }
    }

    /// Whether every request has finished.
    pub fn is_idle(&self) -> bool {
        self.requests.is_empty()
    }

    /// Makes room for this many tokens now. The cache otherwise grows only for running requests, and what it keeps of
    /// finished ones must fit in the room that those leave.
    pub fn reserve(&mut self, tokens: usize) {
        self.cache.grow(tokens.div_ceil(PAGE) + 1);
    }

    /// Runs the model once, on the next token of each running request and on a chunk of the prompts.
    ///
    /// Gives the new tokens. A request is over after its last token or its error, and others go on.
    pub fn step(&mut self) -> Vec<(Ticket, Result<Token>)> {
        let counts = self.plan();
        let mut chosen: Vec<_> = self.requests.iter_mut().zip(counts).filter(|&(_, count)| count > 0).collect();
        chosen.sort_by_key(|((_, request), _)| request.need());
        let (tickets, mut batch): (Vec<_>, Vec<_>) =
            chosen.into_iter().map(|((ticket, request), count)| (*ticket, (request, count))).unzip();
        let mut events = Vec::new();
        if batch.is_empty() {
            return events;
        }
        let outcome = self.runner.run(self.cache.capacity(), &mut batch, |position, request, row| {
            events.extend(request.advance(row).transpose().map(|token| (tickets[position], token)));
        });
        match outcome {
            Ok(()) => batch.into_iter().for_each(|(request, _)| self.cache.publish(&mut request.held, &request.tokens)),
            // The state may be half written. Requests that were not in the step compute theirs again.
            Err(error) => {
                events = tickets.into_iter().map(|ticket| (ticket, Err(error.clone()))).collect();
                (self.runner, self.cache) = (Runner::new(&self.model), new_cache(&self.model));
                self.requests.iter_mut().for_each(|(_, request)| request.held = Held::default());
            }
        }
        let is_over = |token: &Result<Token>| !token.as_ref().is_ok_and(|token| token.finish.is_none());
        events.iter().filter(|(_, token)| is_over(token)).for_each(|&(ticket, _)| self.cancel(ticket));
        events
    }

    /// How many tokens of each of the first requests the next step takes. The cache then has room for them.
    fn plan(&mut self) -> Vec<usize> {
        let count = self.requests.len().min(MOST_RUNNING);
        let (cache, running) = (&mut self.cache, &mut self.requests[..count]);
        for (_, request) in &mut *running {
            let is_long = self.model.layout().long_after.is_some_and(|after| request.tokens.len() > after);
            if is_long != request.held.is_long {
                cache.release(std::mem::replace(&mut request.held, Held::new(is_long)));
            }
            let before = request.held.length;
            cache.resume(&mut request.held, &request.tokens);
            if request.tokens.len() == request.prompt_length {
                request.cached_tokens = (request.cached_tokens + request.held.length - before).min(request.held.length);
            }
        }

        let pending: Vec<_> = running.iter().map(|(_, request)| request.pending()).collect();
        let mut counts = share(&pending, self.model.program().device());
        for position in 0..count {
            let ((_, request), younger) = running[position..].split_first_mut().expect("the position is in range");
            // Room for all its tokens at once, so that prompts don't fill the cache between them and then all wait.
            while counts[position] > 0 && !cache.reserve(&mut request.held, request.tokens.len()) {
                // The youngest gives up its pages, and computes them again when there is room.
                let youngest = younger.iter().rposition(|(_, other)| !other.held.pages.is_empty());
                let victim = youngest.map_or(&mut *request, |at| &mut younger[at].1);
                cache.release(std::mem::take(&mut victim.held));
                counts[youngest.map_or(position, |at| position + 1 + at)..].fill(0);
            }
        }
        counts
    }
}

/// How many of its `pending` tokens each request gets into a step.
///
/// Each that is decoding gets its one. Prompts share a chunk, which is small while others wait for each step. The oldest
/// gets half of it and the shortest the rest, so that neither a long prompt nor a stream of short ones holds up the others.
fn share(pending: &[usize], device: Device) -> Vec<usize> {
    let is_gpu = matches!(device, Device::Cuda(_) | Device::Wgpu(_));
    let mut room = if is_gpu { 2048 } else { 256 } / if pending.contains(&1) { 4 } else { 1 };
    let mut counts: Vec<_> = pending.iter().map(|&pending| usize::from(pending == 1)).collect();
    let mut prompts: Vec<_> = (0..pending.len()).filter(|&at| pending[at] > 1).collect();
    let oldest = prompts.first().map(|&at| (at, room / 2));
    prompts.sort_by_key(|&at| pending[at]);
    for (at, most) in oldest.into_iter().chain(prompts.into_iter().map(|at| (at, usize::MAX))) {
        let more = (pending[at] - counts[at]).min(room).min(most);
        (counts[at], room) = (counts[at] + more, room - more);
    }
    counts
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("requests", &self.requests).finish_non_exhaustive()
    }
}

/// The tokens of one text, from [`Engine::generate`].
#[derive(Debug)]
pub struct Tokens<'a> {
    engine: &'a mut Engine,
    ticket: Ticket,
}

impl Iterator for Tokens<'_> {
    type Item = Result<Token>;

    fn next(&mut self) -> Option<Self::Item> {
        while !self.engine.is_idle() {
            if let Some((_, token)) = self.engine.step().pop() {
                return Some(token);
            }
        }
        None
    }
}

impl Drop for Tokens<'_> {
    fn drop(&mut self) {
        self.engine.cancel(self.ticket);
    }
}
