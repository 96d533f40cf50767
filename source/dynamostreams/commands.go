package dynamostreams

import (
	"context"
	"errors"
	"strings"

	"github.com/relay/relay"
)

// CheckSetup returns what would make Setup fail. It changes nothing. AWS cannot be asked whether it would allow a table to be created.
func (s *source) CheckSetup(ctx context.Context, _ []string, _ *relay.Survey) error {
	err := s.table.CheckSetup(ctx)
	if err != nil && relay.ResultOf(err).Outcome != relay.Misconfigured {
		return err // The service does not answer, so the state table would only fail alike.
	}
	return errors.Join(err, s.state.CheckCreate(ctx))
}

// PlanTeardown is part of the adapter's features. Only the state table has anything to drop.
func (s *source) PlanTeardown(ctx context.Context, names []string) (relay.TeardownPlan, error) {
	return relay.TeardownPlan{
		Store:   strings.Join([]string{s.state.Endpoint, s.state.AWS.Region, s.state.AWS.RoleARN, s.state.Name, s.state.Owner}, " "),
		Refusal: s.state.CheckDrop(ctx, names[0]),
	}, nil
}
