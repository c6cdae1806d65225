//! One panel of bars for each workload.

use std::path::Path;

use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::contenders::Kind;
use crate::summary::{Row, format_count};

const COLUMNS: usize = 2;
const WIDTH: u32 = 920;
const HEADING_HEIGHT: u32 = 40;
const TITLE_HEIGHT: u32 = 44;
const BAR_HEIGHT: u32 = 20;
const LABEL_WIDTH: u32 = 170;
const TEXT_COLOR: RGBColor = RGBColor(31, 35, 40);

pub fn draw_chart(path: &Path, rows: &[Row]) -> anyhow::Result<()> {
    let height = |panels: &[Row]| {
        let bars = panels
            .iter()
            .map(|row| row.summaries.len())
            .max()
            .unwrap_or(0);
        TITLE_HEIGHT + BAR_HEIGHT * bars as u32
    };
    let total = HEADING_HEIGHT + rows.chunks(COLUMNS).map(height).sum::<u32>() + BAR_HEIGHT;
    let root = SVGBackend::new(path, (WIDTH, total)).into_drawing_area();
    // An opaque background keeps the chart legible in light and dark themes.
    root.fill(&WHITE)?;
    let heading =
        "Acquires and releases per second. Longer is better; each panel has its own scale.";
    root.draw_text(heading, &build_font(19, HPos::Left), (12, 22))?;
    let (_, mut rest) = root.split_vertically(HEADING_HEIGHT);
    for panels in rows.chunks(COLUMNS) {
        let (area, below) = rest.split_vertically(height(panels));
        for (area, row) in area.split_evenly((1, COLUMNS)).iter().zip(panels) {
            draw_panel(area, row)?;
        }
        rest = below;
    }
    Ok(root.present()?)
}

fn draw_panel(area: &DrawingArea<SVGBackend, Shift>, row: &Row) -> anyhow::Result<()> {
    area.draw_text(row.workload.title, &build_font(19, HPos::Left), (12, 26))?;
    let (_, bars) = area.split_vertically(TITLE_HEIGHT);
    let (bars, _) = bars.split_vertically(BAR_HEIGHT * row.summaries.len() as u32);
    let fastest = row.summaries.iter().map(|it| it.rate).fold(1.0, f64::max);
    let mut chart = ChartBuilder::on(&bars)
        .margin_left(LABEL_WIDTH)
        .margin_right(56)
        .build_cartesian_2d(0.0..fastest, 0.0..row.summaries.len() as f64)?;
    for (index, it) in row.summaries.iter().rev().enumerate() {
        let middle = index as f64 + 0.5;
        let colour = match it.variant.kind {
            Kind::Hallpass => RGBColor(9, 105, 218),
            Kind::Bridged => RGBColor(128, 184, 245),
            Kind::Redisson => RGBColor(219, 109, 40),
            Kind::Baseline => RGBColor(190, 197, 205),
            _ => RGBColor(110, 119, 129),
        };
        let corners = [(0.0, middle - 0.38), (it.rate, middle + 0.38)];
        chart.draw_series([Rectangle::new(corners, colour.filled())])?;
        let text = |x, content, offset, alignment| {
            EmptyElement::at((x, middle))
                + Text::new(content, (offset, 0), build_font(16, alignment))
        };
        chart.draw_series([
            text(0.0, it.variant.label(), -6, HPos::Right),
            text(it.rate, format_count(it.rate), 6, HPos::Left),
        ])?;
    }
    Ok(())
}

fn build_font(size: u32, alignment: HPos) -> TextStyle<'static> {
    ("sans-serif", size)
        .into_font()
        .color(&TEXT_COLOR)
        .pos(Pos::new(alignment, VPos::Center))
}
