// The scope guards, in a program that never closes its client.
#include <layerscope.h>

#include <utility>

int main()
{
    layerscope_client *client = layerscope_connect(nullptr);
    layerscope_network *network = layerscope_network_new(client, "detector");
    layerscope_layer *conv = layerscope_layer_new(network, "conv", "Conv2d", "cpu");
    layerscope::Scope request(client, "request");
    try {
        layerscope::Scope inference(network);
        layerscope_set_int(inference, "batch", 8);
        layerscope::Scope first(conv);
        layerscope::Scope moved(std::move(first));
        throw 1;
    } catch (int) {
    }
    layerscope::Scope after(client, "after");
}
