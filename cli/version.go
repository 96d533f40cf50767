package cli

import (
	"fmt"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"
)

// Version is what `relay version` prints. Set it before calling Main. The default is the main module's version.
var Version string

type versionReport struct {
	Version  string `json:"version"`
	Go       string `json:"go"`
	Platform string `json:"platform"`
}

func buildVersion() versionReport {
	built := versionReport{Version: Version, Go: runtime.Version(), Platform: runtime.GOOS + "/" + runtime.GOARCH}
	if info, known := debug.ReadBuildInfo(); known && Version == "" {
		built.Version = info.Main.Version
	}
	return built
}

func (a *app) versionCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "version",
		Short: "Print the version",
		Args:  cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			built := buildVersion()
			return report(a, built, fmt.Sprintf("relay %s (%s, %s)", built.Version, built.Go, built.Platform))
		},
	}
}
