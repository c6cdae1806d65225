//! Needs a process of its own: it starts with no recorder, and exhausts the category limit.

use hallpass::Locks;
use metrics_exporter_prometheus::PrometheusBuilder;

#[tokio::test]
async fn a_recorder_may_be_installed_late_and_sees_a_bounded_number_of_categories() {
    let locks = Locks::connect("memory:").await.unwrap();
    let earlier = locks.lock("a").await.unwrap();
    let prometheus = PrometheusBuilder::new().install_recorder().unwrap();
    drop(earlier);
    for number in (0..150).chain([0]) {
        let category = format!("c{number}").leak();
        drop(locks.lock("a").category(category).await.unwrap());
    }

    let page = prometheus.render();
    let series = |metric| page.lines().filter(move |it| it.starts_with(metric));
    assert_eq!(series("hallpass_holders").count(), 101);
    assert!(series("hallpass_holders").all(|it| it.ends_with(" 0")));
    assert_eq!(series("hallpass_info").count(), 1);
    for (category, count) in [("c0", 2), ("overflow", 50)] {
        let labels = format!(r#"{{category="{category}",outcome="granted"}} {count}"#);
        assert!(
            series("hallpass_attempts_total").any(|it| it.ends_with(&labels)),
            "{page}"
        );
    }
}
