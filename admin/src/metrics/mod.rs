//! Prometheus metrics. Nothing is counted here: each scrape reads counts that are kept anyway.

pub mod mount;
pub(crate) mod node;

use std::fmt;

use axum::http::header;
use axum::response::{IntoResponse, Response};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labels = Vec<(&'static str, String)>;

/// One scrape's metrics.
#[derive(Debug, Default)]
pub(crate) struct Sheet(Vec<Family>);

#[derive(Debug)]
struct Family {
    name: &'static str,
    help: &'static str,
    kind: MetricType,
    samples: Vec<(Labels, Value)>,
}

#[derive(Debug)]
enum Value {
    Number(f64),
    /// Each bucket's upper bound, and how many fell in that one alone.
    Histogram {
        sum: f64,
        buckets: Vec<(f64, u64)>,
    },
}

impl Sheet {
    fn add(
        &mut self,
        (name, help, kind): (&'static str, &'static str, MetricType),
        labels: &Labels,
        value: Value,
    ) {
        let at = self.0.iter().position(|family| family.name == name).unwrap_or_else(|| {
            self.0.push(Family { name, help, kind, samples: Vec::new() });
            self.0.len() - 1
        });
        self.0[at].samples.push((labels.clone(), value));
    }

    /// One with no value is left out.
    fn gauge(
        &mut self,
        name: &'static str,
        help: &'static str,
        labels: &Labels,
        value: impl Into<Option<u64>>,
    ) {
        if let Some(value) = value.into() {
            self.add((name, help, MetricType::Gauge), labels, Value::Number(value as f64));
        }
    }

    fn counter(&mut self, name: &'static str, help: &'static str, labels: &Labels, count: u64) {
        self.add((name, help, MetricType::Counter), labels, Value::Number(count as f64));
    }

    fn seconds(&mut self, name: &'static str, help: &'static str, labels: &Labels, ns: u64) {
        self.add((name, help, MetricType::Counter), labels, Value::Number(ns as f64 / 1e9));
    }
}

impl Collector for Sheet {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for Family { name, help, kind, samples } in &self.0 {
            let mut family = encoder.encode_descriptor(name, help, None, *kind)?;
            for (labels, value) in samples {
                let mut sample = family.encode_family(labels)?;
                match (value, kind) {
                    (Value::Number(count), MetricType::Counter) => {
                        sample.encode_counter::<NoLabelSet, _, u64>(count, None)
                    }
                    (Value::Number(value), _) => sample.encode_gauge(value),
                    (Value::Histogram { sum, buckets }, _) => sample
                        .encode_histogram::<NoLabelSet>(
                            *sum,
                            buckets.iter().map(|it| it.1).sum(),
                            buckets,
                            None,
                        ),
                }?;
            }
        }
        Ok(())
    }
}

impl IntoResponse for Sheet {
    fn into_response(self) -> Response {
        let (mut registry, mut text) = (Registry::with_prefix("sluicefs"), String::new());
        registry.register_collector(Box::new(self));
        prometheus_client::encoding::text::encode(&mut text, &registry)
            .expect("a String grows as needed");
        ([(header::CONTENT_TYPE, CONTENT_TYPE)], text).into_response()
    }
}
