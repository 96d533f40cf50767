package undescribed

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/relay/relay"
)

type keys struct {
	// Wait is how long "idle" may last, within MaxSize. The default is 5s.
	Wait time.Duration `yaml:"wait"`
	Box  struct {
		// Name is explained in docs/x.md#y. Required.
		Name string `yaml:"name"`
	} `yaml:"box"`
	MaxSize int `yaml:"max_size" unit:"bytes"`
}

type forgotten struct {
	// Lost is in no section.
	Lost bool `yaml:"lost"`
}

var lazy = relay.Metric{Name: "relay_lazy_total"}

func define(computed string) {
	by := func(label, name, help string) {
		prometheus.NewGaugeVec(prometheus.GaugeOpts{Name: name, Help: help}, []string{label, "fixed"})
	}
	by("kind", "relay_helped", "Some help.")
	by("kind", computed, "Some help.")
}
