// Package statuspage serves the page at / and the /api/status behind it.
// Both show only what the process has in memory, so no request reaches a database.
package statuspage

import (
	"compress/gzip"
	"embed"
	"encoding/json"
	"io"
	"net/http"
	"path"
	"strconv"
	"strings"
	"time"
)

//go:embed assets
var assets embed.FS

// policy allows the page's own files and nothing else. With no trusted types, a browser also refuses to parse any string as markup.
const policy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"

// maxReports bounds the reports that are in memory at once.
const maxReports = 8

// contentTypes are spelled out, since the host's own table may be wrong and browsers are told not to guess.
var contentTypes = map[string]string{
	".html": "text/html; charset=utf-8", ".css": "text/css; charset=utf-8", ".js": "text/javascript; charset=utf-8", ".svg": "image/svg+xml",
}

// Page serves the status page of one process.
type Page struct {
	observe func() Observation
	started time.Time
	history history
	// reporting has an element for each report that is being served.
	reporting chan struct{}
}

// New adds the page to mux. The caller calls Sample every SampleEvery. Any goroutine may call observe.
func New(mux *http.ServeMux, observe func() Observation) *Page {
	p := &Page{observe: observe, started: time.Now().UTC(), reporting: make(chan struct{}, maxReports)}
	mux.HandleFunc("GET /{$}", func(w http.ResponseWriter, r *http.Request) { serveAsset(w, r, "index.html") })
	mux.HandleFunc("GET /assets/{name}", func(w http.ResponseWriter, r *http.Request) { serveAsset(w, r, r.PathValue("name")) })
	mux.HandleFunc("GET /api/status", p.serveReport)
	return p
}

// Sample adds the routes' present statistics to the history that the plots show.
func (p *Page) Sample(now time.Time) { p.history.record(now, p.observe().Routes) }

func setHeaders(w http.ResponseWriter, contentType string) {
	header := w.Header()
	header.Set("Content-Type", contentType)
	header.Set("Content-Security-Policy", policy)
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Referrer-Policy", "no-referrer")
	header.Set("Cross-Origin-Resource-Policy", "same-origin")
	header.Set("Cache-Control", "no-store")
}

func serveAsset(w http.ResponseWriter, r *http.Request, name string) {
	content, err := assets.ReadFile("assets/" + name)
	if err != nil {
		http.NotFound(w, r)
		return
	}
	setHeaders(w, contentTypes[path.Ext(name)])
	_, _ = w.Write(content) //nolint:gosec // The content is embedded. An error means that the client has gone.
}

func (p *Page) serveReport(w http.ResponseWriter, r *http.Request) {
	var since *uint64
	if query := r.URL.Query(); query.Has("since") {
		number, err := strconv.ParseUint(query.Get("since"), 10, 64)
		if err != nil {
			http.Error(w, "since: not a sample's number; use 0 for all history, or history.next from an earlier answer", http.StatusBadRequest)
			return
		}
		since = &number
	}
	select {
	case p.reporting <- struct{}{}:
		defer func() { <-p.reporting }()
	default:
		w.Header().Set("Retry-After", "1")
		http.Error(w, "too many requests at once; try again", http.StatusServiceUnavailable)
		return
	}
	setHeaders(w, "application/json")
	w.Header().Set("Vary", "Accept-Encoding")
	var body io.Writer = w
	if strings.Contains(r.Header.Get("Accept-Encoding"), "gzip") {
		w.Header().Set("Content-Encoding", "gzip")
		compressed, _ := gzip.NewWriterLevel(w, gzip.BestSpeed) // The level is valid.
		defer compressed.Close()
		body = compressed
	}
	_ = json.NewEncoder(body).Encode(p.report(since)) // An error means that the client has gone.
}
