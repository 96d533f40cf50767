package cli

import (
	"encoding/json"
	"os"

	"github.com/spf13/cobra"

	"github.com/relay/relay/internal/config"
)

func (a *app) schemaCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "schema",
		Short: "Print the config's JSON Schema, with which editors complete and check relay.yaml",
		Long: `Print the config's JSON Schema, with which editors complete and check relay.yaml.
It covers every source and sink of this binary; see docs/reference/config-file.md#editor-support.`,
		Example: "  relay schema > relay.schema.json",
		Args:    cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			schema, err := config.Schema(a.adapters)
			if err != nil {
				return err
			}
			encoder := json.NewEncoder(os.Stdout)
			encoder.SetIndent("", "  ")
			return encoder.Encode(schema)
		},
	}
}
