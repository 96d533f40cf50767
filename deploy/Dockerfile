# Build this with `make image`, or `make image BUILDER=docker`. Both first run deploy/stage-image, which fills bin/image.
FROM scratch
COPY bin/image/ /
ENV PATH=/usr/bin
# Every command finds a relay.yaml that is mounted here.
WORKDIR /etc/relay
USER 65532:65532
EXPOSE 9642
ENTRYPOINT ["relay"]
CMD ["run", "--listen", ":9642"]
