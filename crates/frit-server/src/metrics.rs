//! What `/metrics` reports.

use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use frit::{Error, ErrorKind, Result};
use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry,
    TEXT_FORMAT, TextEncoder, exponential_buckets,
};

use crate::failure::{Answer, Failure};

pub struct Metrics {
    registry: Registry,
    requests: IntCounterVec,
    queued: IntGaugeVec,
    tokens: IntCounterVec,
    /// The sizes of batches, and the seconds of a run, to a request's end and to its first token.
    histograms: [HistogramVec; 4],
}

/// Those of one model.
#[derive(Clone)]
pub struct ModelMetrics {
    pub queued: IntGauge,
    pub batch_size: Histogram,
    pub run_time: Histogram,
    pub latency: Histogram,
    pub first_token: Histogram,
    pub prompt_tokens: IntCounter,
    pub cached_tokens: IntCounter,
    pub generated_tokens: IntCounter,
}

fn add<T: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<T>) -> prometheus::Result<T> {
    metric.and_then(|metric| registry.register(Box::new(metric.clone())).map(|()| metric))
}

impl Metrics {
    pub fn new() -> Result<Self> {
        let build = |r: Registry| {
            let histogram = |name: &str, help: &str, first: f64, count: usize| {
                let options = HistogramOpts::new(name, help).buckets(exponential_buckets(first, 2.0, count)?);
                add(&r, HistogramVec::new(options, &["model"]))
            };
            Ok(Self {
                requests: add(
                    &r,
                    IntCounterVec::new(
                        Opts::new("frit_requests_total", "Requests that were answered"),
                        &["route", "status"],
                    ),
                )?,
                queued: add(
                    &r,
                    IntGaugeVec::new(Opts::new("frit_queue_requests", "Requests that wait or run"), &["model"]),
                )?,
                tokens: add(
                    &r,
                    IntCounterVec::new(
                        Opts::new("frit_tokens_total", "Tokens that were read or written"),
                        &["model", "kind"],
                    ),
                )?,
                histograms: [
                    histogram("frit_batch_size", "The sequences, texts or rows of a run", 1.0, 11)?,
                    histogram("frit_run_seconds", "The time of a run of the model", 0.00025, 18)?,
                    histogram("frit_request_seconds", "The time from accepting a request to finishing it", 0.001, 18)?,
                    histogram("frit_first_token_seconds", "The time to the first token of a text", 0.001, 18)?,
                ],
                registry: r,
            })
        };
        build(Registry::new()).map_err(|cause: prometheus::Error| Error::new(ErrorKind::Internal, cause.to_string()))
    }

    pub fn of_model(&self, name: &str) -> ModelMetrics {
        let [batch_size, run_time, latency, first_token] =
            self.histograms.each_ref().map(|all| all.with_label_values(&[name]));
        let [prompt_tokens, cached_tokens, generated_tokens] =
            ["prompt", "cached", "generated"].map(|kind| self.tokens.with_label_values(&[name, kind]));
        ModelMetrics {
            queued: self.queued.with_label_values(&[name]),
            batch_size,
            run_time,
            latency,
            first_token,
            prompt_tokens,
            cached_tokens,
            generated_tokens,
        }
    }

    pub fn count_request(&self, route: &str, status: StatusCode) {
        self.requests.with_label_values(&[route, status.as_str()]).inc();
    }

    pub fn report(&self) -> Answer {
        let text = TextEncoder::new().encode_to_string(&self.registry.gather()).map_err(|_| Failure::lost())?;
        Ok(([(header::CONTENT_TYPE, TEXT_FORMAT)], text).into_response())
    }
}
