"""Implements the web console: a page at `/`, and the state at `/admin/console` that the page shows.

`routes` serves both, with the page's files from `static/`. `state` gathers the data from `members` (each
service's counters), `timelines` (recent requests) and `history` (the charts). With several API servers,
`merged_activity` joins their timelines and charts.

`static/` holds plain ES modules and CSS, with no build step, and is read at start-up. Build elements with
`dom.js`, because the Content-Security-Policy refuses `innerHTML` and inline styles.
"""
