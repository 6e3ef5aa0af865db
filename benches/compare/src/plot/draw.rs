//! Draws a sheet of panels as SVG. The legend has a strip of its own, so it hides nothing.

use plotters::coord::Shift;
use plotters::prelude::*;

use super::axis::{Axis, Scale};
use crate::Result;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

const PANEL: (u32, u32) = (440, 320);
const HEAD: u32 = 72;
const FOOT: u32 = 26;
const FONT: &str = "sans-serif";
const GREY: RGBColor = RGBColor(100, 100, 100);
/// Okabe and Ito's, which the colour-blind can tell apart.
const COLOURS: [RGBColor; 6] = [
    RGBColor(213, 94, 0),
    RGBColor(0, 114, 178),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(230, 159, 0),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Stroke {
    Solid,
    /// In the colour of the solid series before it.
    Dashed,
    /// Grey and dashed, with no marks: something to compare with.
    Reference,
}

pub struct Series {
    pub name: String,
    pub stroke: Stroke,
    pub points: Vec<(f64, f64)>,
}

pub struct Panel {
    pub title: String,
    pub series: Vec<Series>,
}

pub struct Sheet {
    pub title: &'static str,
    pub x: (&'static str, Scale),
    pub y: (&'static str, Scale),
    pub rows: Vec<Vec<Panel>>,
}

/// How a series looks, in every panel that has it.
struct Key<'a> {
    name: &'a str,
    stroke: Stroke,
    colour: RGBColor,
    radius: u32,
}

impl Key<'_> {
    fn draw(&self, area: &Area, line: &[(i32, i32)], marks: &[(i32, i32)]) -> Result<()> {
        let style = self.colour.stroke_width(2);
        match self.stroke {
            Stroke::Solid => area.draw(&PathElement::new(line, style))?,
            _ => area.draw(&plotters::element::DashedPathElement::new(
                line.iter().copied(),
                6,
                4,
                style,
            ))?,
        }
        for &mark in marks.iter().filter(|_| self.stroke != Stroke::Reference) {
            let style = if self.stroke == Stroke::Solid {
                self.colour.filled()
            } else {
                self.colour.into()
            };
            area.draw(&Circle::new(mark, self.radius, style))?;
        }
        Ok(())
    }
}

impl Sheet {
    /// Drops the points that its axes cannot show, and whatever that leaves empty.
    fn prune(&mut self) {
        for panel in self.rows.iter_mut().flatten() {
            for series in &mut panel.series {
                series.points.retain(|&(x, y)| self.x.1.can_show(x) && self.y.1.can_show(y));
            }
            panel.series.retain(|series| !series.points.is_empty());
        }
        let has_data =
            |panel: &Panel| panel.series.iter().any(|series| series.stroke != Stroke::Reference);
        self.rows.iter_mut().for_each(|row| row.retain(has_data));
        self.rows.retain(|row| !row.is_empty());
    }

    fn keys(&self) -> Vec<Key<'_>> {
        let (mut keys, mut solids) = (Vec::<Key>::new(), 0usize);
        for Series { name, stroke, .. } in
            self.rows.iter().flatten().flat_map(|panel| &panel.series)
        {
            if keys.iter().all(|key| key.name != name) {
                solids += usize::from(*stroke == Stroke::Solid);
                let colour = COLOURS[solids.saturating_sub(1) % COLOURS.len()];
                let radius = match (self.x.1, self.y.1) {
                    // Series often coincide at 0%, and then show as rings.
                    (_, Scale::Percent) => 1 + 2 * solids as u32,
                    (Scale::Percent, _) => 5,
                    _ => 3,
                };
                keys.push(Key {
                    radius,
                    name,
                    stroke: *stroke,
                    colour: if *stroke == Stroke::Reference { GREY } else { colour },
                });
            }
        }
        keys.sort_by_key(|key| key.stroke == Stroke::Reference);
        keys
    }

    /// Gives `None` if there is nothing to show.
    pub fn svg(mut self, footer: &str) -> Result<Option<String>> {
        self.prune();
        let Some(columns) = self.rows.iter().map(Vec::len).max() else { return Ok(None) };
        let (width, height) = (PANEL.0 * columns.max(2) as u32, PANEL.1 * self.rows.len() as u32);
        let (keys, mut svg) = (self.keys(), String::new());
        {
            let root = SVGBackend::with_string(&mut svg, (width, HEAD + height + FOOT))
                .into_drawing_area();
            root.fill(&WHITE)?;
            root.draw(&Text::new(self.title, (16, 12), (FONT, 22)))?;
            root.draw(&Text::new(
                footer,
                (16, (HEAD + height + 6) as i32),
                (FONT, 13).into_font().color(&GREY),
            ))?;
            legend(&root, &keys)?;
            let areas = root.margin(HEAD, FOOT, 0, 0).split_evenly((self.rows.len(), columns));
            for (row, areas) in self.rows.iter().zip(areas.chunks(columns)) {
                let points =
                    || row.iter().flat_map(|panel| &panel.series).flat_map(|series| &series.points);
                // The panels of a row share their axes.
                let x = Axis::new(self.x.1, 6.0, points().map(|point| point.0));
                let y = Axis::new(self.y.1, 9.0, points().map(|point| point.1));
                for (panel, area) in row.iter().zip(areas) {
                    self.draw_panel(panel, &keys, (&root, area), (x.clone(), y.clone()))?;
                }
            }
            root.present()?;
        }
        Ok(Some(svg))
    }

    fn draw_panel(
        &self,
        panel: &Panel,
        keys: &[Key],
        (root, area): (&Area, &Area),
        (x, y): (Axis, Axis),
    ) -> Result<()> {
        let mut chart = ChartBuilder::on(area)
            .caption(&panel.title, (FONT, 18))
            .margin(8)
            .margin_right(18)
            .x_label_area_size(42)
            .y_label_area_size(82)
            .build_cartesian_2d(x, y)?;
        chart
            .configure_mesh()
            .light_line_style(TRANSPARENT)
            .bold_line_style(RGBColor(225, 225, 225))
            .label_style((FONT, 14))
            .x_desc(self.x.0)
            .y_desc(self.y.0)
            .draw()?;
        // The first series goes on top.
        for key in keys.iter().rev() {
            for series in panel.series.iter().filter(|series| series.name == key.name) {
                let line: Vec<_> =
                    series.points.iter().map(|point| chart.backend_coord(point)).collect();
                key.draw(root, &line, &line)?;
            }
        }
        Ok(())
    }
}

fn legend(root: &Area, keys: &[Key]) -> Result<()> {
    let (mut x, y) = (16, 52);
    for key in keys {
        key.draw(root, &[(x, y), (x + 26, y)], &[(x + 13, y)])?;
        root.draw(&Text::new(key.name, (x + 32, y - 6), (FONT, 15)))?;
        x += 54 + 7 * key.name.chars().count() as i32;
    }
    Ok(())
}
