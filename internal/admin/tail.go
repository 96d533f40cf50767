package admin

import (
	"context"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/access"
	"github.com/relay/relay/internal/matching"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/spec"
)

// TailRequest asks for events as they commit.
type TailRequest struct {
	// Names are routes or pipelines. With none, every pipeline is read.
	Names []string
	// From is the point to begin at.
	From string
	Only Selection
}

// Tail calls visit with each batch of events, never concurrently, until visit fails or the context ends. It moves no checkpoint.
func (c *Client) Tail(ctx context.Context, request TailRequest, visit func([]*relay.Event) error) error {
	ctx = access.AcceptReadOnly(ctx)
	routes, err := c.tailedRoutes(ctx, request.Names)
	if err != nil {
		return err
	}
	var visiting sync.Mutex
	tailing, ctx := errgroup.WithContext(ctx)
	for _, r := range routes {
		tailing.Go(func() error {
			return r.tail(ctx, request.From, func(events []*relay.Event) error {
				visiting.Lock()
				defer visiting.Unlock()
				return visit(keepEvents(events, request.Only.keeps))
			})
		})
	}
	return tailing.Wait()
}

func (c *Client) tailedRoutes(ctx context.Context, names []string) ([]*storedRoute, error) {
	var routes []*storedRoute
	if len(names) == 0 {
		for _, pipeline := range c.matchAll(ctx).Pipelines {
			routes = append(routes, c.wholePipeline(pipeline))
		}
	}
	for _, name := range names {
		at := slices.IndexFunc(c.config.Pipelines, func(pipeline spec.Pipeline) bool { return pipeline.Name == name })
		if at >= 0 {
			routes = append(routes, c.wholePipeline(matching.New(c.config).Pipeline(ctx, c.config.Pipelines[at])))
			continue
		}
		r, _, err := c.findRoute(ctx, name)
		if err != nil {
			return nil, err
		}
		routes = append(routes, r)
	}
	return routes, nil
}

// wholePipeline returns the pipeline's first route without its filter.
func (c *Client) wholePipeline(pipeline spec.Pipeline) *storedRoute {
	r := c.newRoute(pipeline, pipeline.Routes[0])
	r.config.Filter = route.Filter{}
	return r
}

func (r *storedRoute) tail(ctx context.Context, point string, visit func([]*relay.Event) error) error {
	if err := r.load(ctx); err != nil {
		return err
	}
	from, err := r.parsePoint("--from", point)
	if err != nil {
		return err
	}
	pipeline, _, _ := strings.Cut(r.config.Name, "/")
	announce := sync.OnceFunc(func() { r.log.Info("following", "pipeline", pipeline) })
	return r.follow(ctx, from, func(batch relay.Batch) error {
		announce()
		return visit(batch.Events)
	})
}
