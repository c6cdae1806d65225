//! Drawing a snapshot of the store.

use std::time::Instant;

use hallpass::Mode;
use hallpass::inspect::State;
use ratatui::Frame;
use ratatui::layout::Constraint::{self, Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::{self, Span};
use ratatui::widgets::{Block, Borders, Paragraph, Row, Table, Wrap};

use super::ranking::{LockSummary, Participant};
use super::scan::{Snapshot, StoreStatus};
use super::text::{fit_to_width, format_age};

const COLUMN_GAP: u16 = 2;
/// Below this width, the token column is hidden.
const MIN_WIDTH_FOR_TOKENS: u16 = 72;

#[derive(Clone, Copy)]
pub enum Pane {
    Contended,
    Holds,
    Waits,
}

/// Draws all panes, or only the `zoomed` one.
pub fn draw(frame: &mut Frame<'_>, snapshot: &Snapshot, zoomed: Option<Pane>) {
    let store_status = format_store_status(snapshot);
    let status_row_count = store_status
        .width()
        .div_ceil(frame.area().width.max(1).into());
    // Wrapping at words can take one more row.
    let status_row_count = (status_row_count + usize::from(status_row_count > 1)).min(4) as u16;
    let rows = [Length(1), Length(status_row_count), Fill(1), Length(1)];
    let [top, notice, body, bottom] = Layout::vertical(rows).areas(frame.area());
    frame.render_widget(format_header(snapshot), top);
    frame.render_widget(
        Paragraph::new(store_status).wrap(Wrap { trim: true }),
        notice,
    );
    frame.render_widget("q quit   1 2 3 one pane   0 all panes".dim(), bottom);

    let all = [Pane::Contended, Pane::Holds, Pane::Waits];
    let panes = zoomed.as_ref().map_or(&all[..], std::slice::from_ref);
    let areas = Layout::vertical(panes.iter().map(|_| Fill(1))).split(body);
    for (pane, &area) in panes.iter().zip(areas.iter()) {
        match pane {
            Pane::Contended => draw_contended(frame, area, snapshot),
            Pane::Holds => draw_holds(frame, area, snapshot),
            Pane::Waits => draw_waits(frame, area, snapshot),
        }
    }
}

fn format_header(snapshot: &Snapshot) -> text::Line<'static> {
    let totals = snapshot.totals;
    let estimate_prefix = if totals.estimated { "~" } else { "" };
    let counts = format!(
        "  names {estimate_prefix}{}  contended {}  waiters {}  ",
        totals.names, totals.contended, totals.waiters
    );
    let progress = match snapshot.scan_started_at {
        Some(start) => format!("scanning for {}", format_age(start.elapsed())),
        None => String::new(),
    };
    let counts = snapshot.updated_at.map_or("  ".into(), |_| counts);
    text::Line::from(vec![
        "hallpass top".cyan().bold(),
        counts.into(),
        progress.dim(),
    ])
}

fn format_store_status(snapshot: &Snapshot) -> Span<'static> {
    match &snapshot.store_status {
        StoreStatus::Connecting => "Connecting…".yellow(),
        StoreStatus::Responding(State::Open) => "".into(),
        StoreStatus::Responding(state) => format!("NOT GRANTING: {state}").yellow().bold(),
        StoreStatus::Failing(reason) => {
            let stale = snapshot
                .updated_at
                .map(|it| format!(" (data {} old)", format_age(it.elapsed())));
            // The server's message may contain escape sequences.
            let reason = reason.replace(char::is_control, " ");
            let stale = stale.unwrap_or_default();
            format!("NO RESPONSE{stale}: {reason}").red().bold()
        }
    }
}

fn draw_contended(frame: &mut Frame<'_>, area: Rect, snapshot: &Snapshot) {
    let columns = [
        ("NAME", Fill(2)),
        ("WAITERS", Length(7)),
        ("HOLDERS", Length(7)),
        ("WAITED", Length(7)),
        ("HELD BY", Fill(3)),
    ];
    let rows = snapshot.top_locks.contended().into_iter().map(|summary| {
        let waited = summary
            .waiting_since()
            .map(|since| format_elapsed(snapshot, since));
        [
            summary.name.clone(),
            format!(
                "{}{}",
                summary.waiters,
                if summary.complete { "" } else { "+" }
            ),
            summary.holders.to_string(),
            waited.unwrap_or_default(),
            format_holders(summary),
        ]
    });
    draw_table(frame, area, "1 Most contended", columns, rows);
}

fn draw_holds(frame: &mut Frame<'_>, area: Rect, snapshot: &Snapshot) {
    let columns = [
        ("NAME", Fill(2)),
        ("HELD", Length(7)),
        ("MODE", Length(9)),
        (
            "TOKEN",
            Length(if area.width < MIN_WIDTH_FOR_TOKENS {
                0
            } else {
                16
            }),
        ),
        ("HELD BY", Fill(3)),
    ];
    let rows = snapshot
        .top_locks
        .longest_held()
        .into_iter()
        .filter_map(|summary| {
            let (holder, token) = summary.oldest_holder.as_ref()?;
            Some([
                summary.name.clone(),
                format_elapsed(snapshot, holder.since),
                format_mode(holder.mode),
                token.to_string(),
                format_holders(summary),
            ])
        });
    draw_table(frame, area, "2 Longest holds", columns, rows);
}

fn draw_waits(frame: &mut Frame<'_>, area: Rect, snapshot: &Snapshot) {
    let columns = [
        ("NAME", Fill(2)),
        ("WAITED", Length(7)),
        ("MODE", Length(9)),
        ("WAITER", Fill(3)),
        ("WAITS FOR", Fill(3)),
    ];
    let rows = snapshot
        .top_locks
        .longest_awaited()
        .into_iter()
        .flat_map(|summary| {
            summary.first_waiters.iter().map(move |waiter| {
                [
                    summary.name.clone(),
                    format_elapsed(snapshot, waiter.since),
                    format_mode(waiter.mode),
                    format_participant(waiter),
                    format_holders(summary),
                ]
            })
        });
    draw_table(frame, area, "3 Who waits for whom", columns, rows);
}

/// Every cell passes through [`fit_to_width`] here.
fn draw_table<const N: usize>(
    frame: &mut Frame<'_>,
    area: Rect,
    title: &str,
    columns: [(&str, Constraint); N],
    rows: impl Iterator<Item = [String; N]>,
) {
    let layout = Layout::horizontal(columns.map(|it| it.1)).spacing(COLUMN_GAP);
    let widths = layout.areas::<N>(area).map(|column| column.width);
    let rows = rows.take(area.height.into()).map(|cells| {
        let fitted = cells.iter().zip(widths);
        Row::new(fitted.map(|(cell, width)| fit_to_width(cell, width.into())))
    });
    let block = Block::new()
        .borders(Borders::TOP)
        .border_style(Style::new().cyan())
        .title(format!("{title} ").bold());
    let table = Table::new(rows, widths.map(Length))
        .header(Row::new(columns.map(|it| it.0)).bold())
        .column_spacing(COLUMN_GAP)
        .block(block);
    frame.render_widget(table, area);
}

/// Ages do not advance while the store does not respond.
fn format_elapsed(snapshot: &Snapshot, since: Instant) -> String {
    format_age(snapshot.updated_at.unwrap_or(since).duration_since(since))
}

fn format_mode(mode: Mode) -> String {
    match mode {
        Mode::Permit(count) => format!("1 of {count}"),
        mode => mode.to_string(),
    }
}

fn format_participant(participant: &Participant) -> String {
    let process = format!("{}:{}", participant.owner.host, participant.owner.pid);
    match &participant.label {
        Some(label) => format!("{label} {process}"),
        None => process,
    }
}

fn format_holders(summary: &LockSummary) -> String {
    match (&summary.oldest_holder, summary.holders) {
        (None, _) => "-".into(),
        (Some((holder, _)), ..=1) => format_participant(holder),
        (Some((holder, _)), all) => format!("{} +{}", format_participant(holder), all - 1),
    }
}

#[cfg(test)]
mod tests {
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;

    use super::super::ranking::tests::create_summary;
    use super::*;

    #[test]
    fn no_size_of_screen_panics_or_shows_a_control_character() {
        let mut snapshot = Snapshot::default();
        snapshot
            .top_locks
            .insert(create_summary("注\x1b[2J\u{9b}\r", Instant::now(), 9));
        snapshot.store_status = StoreStatus::Failing("down\x1b[2J".into());
        for (width, height) in [(0, 0), (1, 1), (3, 40), (20, 5), (80, 24), (300, 2)] {
            let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
            let drawn = terminal.draw(|frame| draw(frame, &snapshot, None)).unwrap();
            let screen: String = drawn.buffer.content.iter().map(|it| it.symbol()).collect();
            assert!(!screen.contains(char::is_control), "{screen:?}");
            assert_eq!(screen.contains(r"\u{1b}"), width == 80, "{screen}");
        }
    }
}
