//! Which sequence has which pages of the KV cache.
//!
//! A full page is known by its tokens and by the page before it. A sequence that starts like another shares its pages, and
//! those of a finished one stay until their room is needed. The cache grows only for what running sequences need.

use std::collections::{BTreeMap, HashMap};

use frit::decoder::PAGE;

/// The pages that a cache starts with.
const LEAST_PAGES: usize = 32;

/// What a full page holds: the identity of all that comes before it, and its tokens.
type Key = (u64, [u32; PAGE]);

#[derive(Clone, Default)]
struct Page {
    users: usize,
    /// Its key and its identity, if others may share it.
    known_as: Option<(Key, u64)>,
    /// When it last lost its users.
    left: u64,
}

/// What the cache holds of one sequence.
#[derive(Debug, Default)]
pub(super) struct Held {
    pub pages: Vec<u32>,
    /// The tokens that have been through the model.
    pub length: usize,
    /// Its place in the state of recurrent layers, or 0.
    pub seat: usize,
    /// Whether its keys are turned by the angles for long sequences.
    pub is_long: bool,
    /// The identities of its first pages.
    identities: Vec<u64>,
}

impl Held {
    pub fn new(is_long: bool) -> Self {
        Self { is_long, ..Self::default() }
    }

    /// The key of the page after those that have an identity, if `tokens` fill it.
    fn next_key(&self, tokens: &[u32]) -> Option<Key> {
        let before = self.identities.last().copied().unwrap_or(self.is_long.into());
        Some((before, *tokens.as_chunks().0.get(self.identities.len())?))
    }
}

pub(super) struct Cache {
    /// Page 0 is nobody's. Padding is written there.
    pages: Vec<Page>,
    most_pages: usize,
    free: Vec<u32>,
    /// The known pages with no user, by when they lost it.
    idle: BTreeMap<u64, u32>,
    known: HashMap<Key, u32>,
    /// It numbers identities and moments, from 2.
    clock: u64,
    /// Whether each seat is taken. There are none unless the model has recurrent layers.
    seats: Vec<bool>,
    /// A recurrent state can't be wound back, so it serves only a prompt that goes on from all of its tokens.
    parked: Option<(Vec<u32>, Held)>,
}

impl Cache {
    /// For at most this many tokens.
    pub fn new(tokens: usize, is_recurrent: bool) -> Self {
        Self {
            pages: vec![Page::default()],
            most_pages: tokens.div_ceil(PAGE) + 1,
            free: Vec::new(),
            idle: BTreeMap::new(),
            known: HashMap::new(),
            clock: 1,
            seats: vec![true; is_recurrent.into()],
            parked: None,
        }
    }

    /// The pages and the seats that the model's state must have.
    pub fn capacity(&self) -> [usize; 2] {
        [self.pages.len(), self.seats.len()]
    }

    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// Moves `held` on over whatever is known of `tokens`, but for the last, whose logits are needed.
    pub fn resume(&mut self, held: &mut Held, tokens: &[u32]) {
        let tokens = &tokens[..tokens.len() - 1];
        if held.pages.is_empty()
            && let Some((known, parked)) = self.parked.take()
        {
            if tokens.starts_with(&known) && parked.is_long == held.is_long {
                *held = parked
            } else {
                self.release(parked)
            }
        }
        while held.pages.len() == held.identities.len()
            && let Some(&number) = held.next_key(tokens).and_then(|key| self.known.get(&key))
        {
            let page = &mut self.pages[number as usize];
            self.idle.remove(&page.left);
            page.users += 1;
            held.identities.extend(page.known_as.map(|(_, identity)| identity));
            held.pages.push(number);
            held.length += PAGE;
        }
    }

    /// Gives `held` room for this many tokens in all, unless the running sequences have taken every page.
    pub fn reserve(&mut self, held: &mut Held, length: usize) -> bool {
        if !self.seats.is_empty() && held.seat == 0 {
            held.seat = self.seats.iter().position(|is_taken| !is_taken).unwrap_or(self.seats.len());
            self.seats.resize(self.seats.len().max((held.seat + 1).next_power_of_two()), false);
            self.seats[held.seat] = true;
        }
        while held.pages.len() * PAGE < length {
            let Some(number) = self.take_page() else { return false };
            self.pages[number as usize].users = 1;
            held.pages.push(number);
        }
        true
    }

    fn take_page(&mut self) -> Option<u32> {
        if self.free.is_empty() {
            if let Some((_, number)) = self.idle.pop_first() {
                self.pages[number as usize].known_as.take().map(|(key, _)| self.known.remove(&key));
                return Some(number);
            }
            match self.parked.take() {
                Some((_, parked)) => self.release(parked),
                None => self.grow(2 * self.pages.len()),
            }
        }
        self.free.pop()
    }

    /// Has at least this many pages, within the limit.
    pub fn grow(&mut self, pages: usize) {
        let count = pages.max(LEAST_PAGES).min(self.most_pages).max(self.pages.len());
        self.free.splice(..0, (self.pages.len() as u32..count as u32).rev());
        self.pages.resize(count, Page::default());
    }

    /// Lets others share the pages that `held` has filled.
    pub fn publish(&mut self, held: &mut Held, tokens: &[u32]) {
        while let Some(key) = held.next_key(&tokens[..held.length]).filter(|_| self.seats.is_empty()) {
            // If another sequence was there first, its page is the one that is shared.
            let number = *self.known.entry(key).or_insert(held.pages[held.identities.len()]);
            let fresh = self.tick();
            held.identities.push(self.pages[number as usize].known_as.get_or_insert((key, fresh)).1);
        }
    }

    /// Takes back what a sequence with these tokens held, and keeps it for a while.
    pub fn retire(&mut self, held: Held, tokens: &[u32]) {
        let released = if held.seat == 0 {
            Some(held)
        } else {
            self.parked.replace((tokens[..held.length].to_vec(), held)).map(|(_, held)| held)
        };
        released.into_iter().for_each(|held| self.release(held));
    }

    pub fn release(&mut self, held: Held) {
        if held.seat > 0 {
            self.seats[held.seat] = false;
        }
        // The last page is the first to be reused, since it is of no use without those before it.
        for &number in held.pages.iter().rev() {
            let (now, page) = (self.tick(), &mut self.pages[number as usize]);
            page.users -= 1;
            match (page.users, page.known_as) {
                (0, None) => self.free.push(number),
                (0, Some(_)) => {
                    page.left = now;
                    self.idle.insert(now, number);
                }
                _ => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    /// Each slot holds a hash of its token and all before it, as a key depends on those.
    #[test]
    fn a_sequence_only_ever_sees_its_own_keys_and_no_page_is_lost() {
        let random = &mut SmallRng::seed_from_u64(3);
        for is_recurrent in [false, true] {
            let (mut cache, mut slots, mut reused) = (Cache::new(40 * PAGE, is_recurrent), vec![0; 41 * PAGE], 0);
            let (mut running, mut last): (Vec<(Vec<u32>, Held)>, Vec<u32>) = Default::default();
            for _ in 0..20_000 {
                if running.len() < 8 {
                    last.truncate(if random.random() { random.random_range(0..200) } else { 300 });
                    last.extend((0..random.random_range(2..60)).map(|_| random.random_range(0..2u32)));
                    running.push((last.clone(), Held::new(false)));
                }
                let at = random.random_range(0..running.len());
                let (tokens, held) = &mut running[at];
                let before = held.length;
                cache.resume(held, tokens);
                reused += held.length - before;
                let length = (held.length + random.random_range(1..100)).min(tokens.len());
                let has_room = cache.reserve(held, length);
                let mut key = 1u64;
                for (position, &token) in tokens[..if has_room { length } else { 0 }].iter().enumerate() {
                    key = key.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(token.into());
                    let slot = &mut slots[held.pages[position / PAGE] as usize * PAGE + position % PAGE];
                    if position < held.length { assert_eq!(*slot, key) } else { *slot = key }
                }
                held.length = if has_room { length } else { held.length };
                cache.publish(held, tokens);
                if !has_room || length == tokens.len() {
                    let (tokens, held) = running.swap_remove(at);
                    cache.retire(held, &tokens);
                    last = tokens;
                }
            }
            running.into_iter().chain(cache.parked.take()).for_each(|(_, held)| cache.release(held));
            assert_eq!(cache.free.len() + cache.idle.len(), 40);
            assert!(reused > 1000, "{reused}");
        }
    }
}
