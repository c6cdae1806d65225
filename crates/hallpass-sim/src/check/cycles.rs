//! Guarantee 7: only a request on a cycle of holders fails, and only one per cycle. The progress
//! check verifies that every cycle is resolved.

use std::time::Duration;

use super::may_block;
use crate::history::History;

/// The wait-for graph, as pairs of waiter ids. In `(a, b)`, `a` waits for an ancestor of `b`.
pub type WaitForGraph = Vec<(usize, usize)>;

/// A request that failed with a deadlock error, and the wait-for graph at that time.
pub struct Victim {
    id: usize,
    time: Duration,
    graph: WaitForGraph,
}

/// Records the wait-for graph before a grant, because a grant that a victim's failure enables can
/// be observed just before the victim's error.
pub fn record_graph_before_grant(history: &mut History) {
    let (graph, now) = (build_graph(history), history.now());
    history
        .graphs_before_grants
        .retain(|(time, _)| *time == now);
    history.graphs_before_grants.push((now, graph));
}

pub fn check_victim(history: &mut History, id: usize) {
    let (mut graph, time) = (build_graph(history), history.now());
    for (graph_time, earlier_graph) in &mut history.graphs_before_grants {
        if *graph_time == time && is_on_cycle(earlier_graph, id, None) {
            graph = earlier_graph.clone();
        }
        earlier_graph.retain(|edge| edge.0 != id);
    }
    // The errors of two cycles that share a request may arrive in either order.
    let overlaps_cycle = |other: &Victim| {
        time - other.time <= history.max_propagation_delay
            && is_on_cycle(&other.graph, id, None)
            && is_on_cycle(&other.graph, other.id, Some(id))
    };
    if !is_on_cycle(&graph, id, None) && !history.victims.iter().any(overlaps_cycle) {
        let victim = &history.requests[id];
        history.record_violation(format!(
            "guarantee 7: {victim} fails, but is on no cycle of holders"
        ));
    }
    history.victims.push(Victim { id, time, graph });
}

fn build_graph(history: &History) -> WaitForGraph {
    let waiters = || history.requests.iter().filter(|it| it.is_waiting());
    let pairs = waiters().flat_map(|waiter| waiters().map(move |other| (waiter, other)));
    let pairs = pairs.filter(|(waiter, other)| {
        let mut holders = history.ancestors(other.id).skip(1);
        holders.any(|holder| may_block(waiter, holder) && !history.is_within(waiter.id, holder.id))
    });
    pairs.map(|(waiter, other)| (waiter.id, other.id)).collect()
}

fn is_on_cycle(graph: &WaitForGraph, start: usize, excluded: Option<usize>) -> bool {
    let (mut reached, mut frontier) = (Vec::new(), vec![start]);
    while let Some(waiter) = frontier.pop() {
        for &(_, next) in graph
            .iter()
            .filter(|it| it.0 == waiter && Some(it.1) != excluded)
        {
            if !reached.contains(&next) {
                reached.push(next);
                frontier.push(next);
            }
        }
    }
    reached.contains(&start)
}
