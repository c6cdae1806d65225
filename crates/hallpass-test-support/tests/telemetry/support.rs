use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use hallpass::Locks;
use hallpass_test_support::TEST_TIMEOUT;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;

static PROMETHEUS: LazyLock<PrometheusHandle> = LazyLock::new(|| {
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Capture)).unwrap();
    let builder = PrometheusBuilder::new().set_buckets(&[0.01, 1.0]).unwrap();
    builder.install_recorder().unwrap()
});
static CLOSED: Mutex<Vec<Fields>> = Mutex::new(Vec::new());
/// The events at `WARN` that depend on no span.
pub static WARNINGS: Mutex<Vec<Fields>> = Mutex::new(Vec::new());

pub async fn connect(url: &str) -> Locks {
    LazyLock::force(&PROMETHEUS);
    Locks::connect(url).await.unwrap()
}

pub fn scrape_metrics() -> String {
    PROMETHEUS.render()
}

/// The sum of the series of `hallpass_{metric}` that have all these label values.
pub fn sum_metric(metric: &str, labels: &[&str]) -> f64 {
    let (page, metric) = (scrape_metrics(), format!("hallpass_{metric}"));
    let series = page.lines().filter(|line| {
        line.split(['{', ' ']).next() == Some(&metric)
            && labels.iter().all(|it| line.contains(&format!("=\"{it}\"")))
    });
    let values = series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
    values.sum()
}

pub async fn wait_for_metric(metric: &str, labels: &[&str]) {
    let seen = async {
        while sum_metric(metric, labels) == 0.0 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    let seen = tokio::time::timeout(TEST_TIMEOUT, seen).await;
    assert!(
        seen.is_ok(),
        "no {metric} {labels:?} in\n{}",
        scrape_metrics()
    );
}

/// Checks the one request of `category`, which has ended, and returns its span.
#[track_caller]
pub fn assert_single_request(category: &str, outcome: &str) -> Fields {
    let closed = CLOSED.lock().unwrap().clone();
    let mut spans =
        (closed.into_iter()).filter(|it| it.0.get("category").is_some_and(|it| it == category));
    let span = spans.next().expect("a closed span");
    assert_eq!(spans.count(), 0);
    assert_eq!(&span["outcome"], outcome);
    assert!(span.number("wait_ms") >= 0.0);
    assert!(span["instance"].ends_with(&format!(":{}", std::process::id())));
    assert_eq!(sum_metric("attempts_total", &[category]), 1.0);
    assert_eq!(sum_metric("attempts_total", &[category, outcome]), 1.0);
    assert_eq!(sum_metric("wait_seconds_count", &[category]), 1.0);
    let [holds, contended] = [outcome == "granted", &span["contended"] == "true"].map(f64::from);
    assert_eq!(sum_metric("hold_seconds_count", &[category]), holds);
    assert_eq!(sum_metric("contended_total", &[category]), contended);
    assert_eq!(sum_metric("waiters", &[category]), 0.0);
    assert_eq!(sum_metric("holders", &[category]), 0.0);
    span
}

/// A span's fields, with the name of its `parent` and the messages of its `events`.
#[derive(Clone, Debug, Default)]
pub struct Fields(BTreeMap<&'static str, String>);

impl Fields {
    pub fn number(&self, field: &str) -> f64 {
        self[field].parse().unwrap()
    }
}

impl std::ops::Index<&str> for Fields {
    type Output = str;

    fn index(&self, field: &str) -> &str {
        self.0.get(field).map_or("", String::as_str)
    }
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(field.name(), value.into());
    }
}

struct Capture;

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Capture {
    fn on_new_span(&self, attributes: &Attributes, id: &Id, context: Context<S>) {
        let (span, mut fields) = (context.span(id).unwrap(), Fields::default());
        attributes.record(&mut fields);
        (fields.0).extend(span.parent().map(|it| ("parent", it.name().into())));
        span.extensions_mut().insert(fields);
    }

    fn on_record(&self, id: &Id, values: &Record, context: Context<S>) {
        let span = context.span(id).unwrap();
        values.record(span.extensions_mut().get_mut::<Fields>().unwrap());
    }

    fn on_event(&self, event: &Event, context: Context<S>) {
        let mut event_fields = Fields::default();
        event.record(&mut event_fields);
        if let Some(span) = context.event_span(event) {
            let mut extensions = span.extensions_mut();
            let fields = extensions.get_mut::<Fields>().unwrap();
            *fields.0.entry("events").or_default() += &format!("{};", &event_fields["message"]);
        } else if *event.metadata().level() == tracing::Level::WARN {
            WARNINGS.lock().unwrap().push(event_fields);
        }
    }

    fn on_close(&self, id: Id, context: Context<S>) {
        let fields = context.span(&id).unwrap().extensions_mut().remove();
        CLOSED.lock().unwrap().extend(fields);
    }
}

/// Waits for a span that another thread closes.
pub fn wait_for_span_close(category: &str) {
    hallpass_test_support::wait_until("the span closes", || {
        let closed = CLOSED.lock().unwrap();
        closed.iter().any(|it| &it["category"] == category)
    });
}
